"""The graph of examples/ernie_vl.py against the class of transformers."""

import runpy

import numpy as np
import pytest
import torch
import transformers as hf
from transformers.vision_utils import get_vision_position_ids

import shardwise as sw
from commands import ROOT
from models import assert_match, run, torch_arrays, torch_step

EXAMPLE = runpy.run_path(ROOT / "examples/ernie_vl.py")
Config, Ernie, Job = (EXAMPLE[name] for name in ("Config", "Ernie", "Job"))
TEXT = {"vocabulary": 50, "hidden": 48, "layers": 3, "heads": 4, "kv_heads": 2, "mlp": 20}
MIXTURE = {"experts": 5, "choices": 2, "text_width": 6, "vision_width": 4}
VISION = {"vision_hidden": 16, "vision_layers": 2, "vision_heads": 2, "vision_mlp": 12, "patch": 12}
JOB = Job(batch=2, images=2, image_tokens=6, text_tokens=7, dtype="float32", trains_vision=True)
GRID, IMAGE_ID = [1, 4, 6], 49


def small_class():
    text = {"vocab_size": 50, "hidden_size": 48, "num_hidden_layers": 3, "intermediate_size": 20}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "moe_intermediate_size": [6, 4]}
    text |= {"moe_num_experts": 5, "moe_k": 2, "use_cache": False}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 50, "mrope_section": [2, 2, 2]}
    vision = {
        "depth": 2,
        "hidden_size": 16,
        "num_heads": 2,
        "intermediate_size": 12,
        "patch_size": 2,
    }
    config = hf.Ernie4_5_VLMoeConfig(
        text_config=text,
        vision_config=vision,
        image_token_id=IMAGE_ID,
        experts_implementation="eager",
    )
    torch.manual_seed(0)
    model = hf.Ernie4_5_VLMoeForConditionalGeneration(config).train()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def signed(name, tables, signs):
    cos, sin = (table.reshape(-1, 1, len(signs)).numpy() for table in tables)
    return {f"{name}.cos": cos, f"{name}.sin": sin * np.float32(signs)}


@pytest.fixture(scope="module")
def step():
    """The graph's arrays, and what the class makes of them."""
    model = small_class()
    ids = torch.cat([torch.full((2, 12), IMAGE_ID), torch.randint(IMAGE_ID, (2, 7))], 1)
    kinds, labels = (ids == IMAGE_ID).long(), ids.where(ids != IMAGE_ID, -100)
    pixels = torch.randn(4, 24, 12)
    places = torch.randint(30, (3, 1, 19))
    inputs = {"input_ids": ids, "labels": labels, "position_ids": places.expand(-1, 2, -1)}
    inputs |= {"pixel_values": pixels.flatten(0, 1), "image_grid_thw": torch.tensor([GRID] * 4)}
    expected = torch_step(model, inputs | {"moe_mm_token_type_ids": kinds})
    shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    arrays = torch_arrays(
        model, {"labels": shifted, "text_ids": ids[:, 12:], "pixel_values": pixels}
    )
    patches = get_vision_position_ids(torch.tensor([GRID]), 2)
    parts = model.model
    arrays |= signed("text_rope", parts.language_model.rotary_emb(pixels, places), [-1, 1] * 6)
    arrays |= signed(
        "patch_rope", parts.vision_tower.rotary_emb(pixels, patches), [-1] * 4 + [1] * 4
    )
    return arrays, expected


@pytest.mark.parametrize("mesh", [[3], [2, 2]], ids=str)
def test_a_small_copy_gives_the_loss_and_every_gradient_of_the_class(step, mesh):
    arrays, expected = step
    graph = Ernie(Config(**TEXT, **MIXTURE, **VISION), JOB).model().on(sw.Mesh(mesh))
    cluster = sw.Cluster("p800", cards=graph.mesh.size, flops=1e8, link_latency=1e-9)
    plan = sw.autoshard(graph, cluster)
    assert plan.comm_bytes > 0
    assert_match(run(plan, arrays), expected)


def test_in_a_pipeline_too(step):
    arrays, expected = step
    graph = Ernie(Config(**TEXT, **MIXTURE, **VISION), JOB).model().on(sw.Mesh([2]))
    cluster = sw.Cluster("p800", cards=4, flops=1e8, link_latency=1e-9)
    plan = sw.autoshard(graph, cluster, stages=2, microbatches=2)
    assert_match(run(plan, arrays), expected)


def test_at_full_size_it_has_the_parameters_of_the_class():
    with torch.device("meta"):
        model = hf.Ernie4_5_VLMoeForConditionalGeneration(hf.Ernie4_5_VLMoeConfig())
    plan = sw.propagate(Ernie(Config(), Job()).model().on(sw.Mesh([1])))
    assert plan.parameters == model.num_parameters()
