"""Mixtures of experts of transformers, against autograd."""

import functools

import numpy as np
import pytest
import torch
import transformers as hf

import shardwise as sw
from layouts import assert_verifies
from models import MESHES, VOCABULARY, assert_match, ops_of, run, tokens, torch_arrays, torch_step

pytestmark = pytest.mark.filterwarnings("error:Shardwise has no rule")

SMALL = {
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "vocab_size": VOCABULARY,
    "initializer_range": 0.3,
}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
NARROW = {"moe_intermediate_size": 10, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
MODELS = {
    "mixtral": (hf.MixtralForCausalLM, BALANCED | {"num_local_experts": 5}),
    "qwen3": (hf.Qwen3MoeForCausalLM, BALANCED | NARROW | {"num_experts": 7, "head_dim": 4}),
    "ernie": (
        hf.Ernie4_5_MoeForCausalLM,
        BALANCED | {"moe_intermediate_size": 10, "moe_num_experts": 5, "moe_k": 2},
    ),
    "deepseek": (
        hf.DeepseekV3ForCausalLM,
        NARROW
        | LATENT
        | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
        | {"v_head_dim": 4},
    ),
}
WAYS = {"tokens": "t/t", "width": "t/f", "partial sums": "t/e", "dispatch": "t@e/t@e"}


@functools.cache
def imported(name):
    kind, fields = MODELS[name]
    torch.manual_seed(0)
    model = kind(kind.config_class(**SMALL, **fields, experts_implementation="eager")).train()
    arrays = map(torch.tensor, tokens(np.random.default_rng(0)))
    inputs = dict(zip(("input_ids", "attention_mask", "labels"), arrays, strict=True))
    return model, inputs, sw.import_model(model, inputs)


def plan_of(name, mesh, way):
    _, inputs, graph = imported(name)
    layers = [node["name"] for node in ops_of(graph) if node["op"] == "experts"]
    assert layers
    strategies = {node + end: WAYS[way] for node in layers for end in ("", ".backward")}
    return sw.propagate(graph.on(mesh, dict.fromkeys(inputs, "S(0),R")), strategies=strategies)


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_every_gradient_match_however_the_experts_are_split(name):
    model, inputs, _ = imported(name)
    expected = torch_step(model, inputs)
    assert np.abs(expected["model.layers.1.mlp.gate.weight.grad"]).max() > 0
    for mesh in MESHES:
        for way in WAYS:
            plan = plan_of(name, mesh, way)
            assert any(step.kind == "dispatch" for step in plan.steps) == (way == "dispatch")
            assert_match(run(plan, torch_arrays(model, inputs)), expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_plan_that_dispatches_is_stored_dumped_and_verified(name, tmp_path):
    plan = plan_of(name, MESHES[1], "dispatch")
    sw.save(plan, tmp_path / "plan.json")
    loaded = sw.load(tmp_path / "plan.json")
    assert (loaded, loaded.worst_bytes) == (plan, plan.worst_bytes)
    assert_verifies(loaded)
    assert len(sw.dump(loaded, axes=["tp"])["calls"]) == len(plan.strategies)


def test_a_model_that_takes_use_cache_among_its_keywords_makes_no_cache():
    model = hf.GraniteMoeForCausalLM(hf.GraniteMoeConfig(**SMALL))
    assert "experts" in {node["op"] for node in ops_of(sw.import_model(model, batch=2, seq=4))}


def test_experts_with_another_gate_keep_their_own_meaning():
    model = hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL, hidden_act="relu"))
    with pytest.warns(UserWarning, match="grouped_mm"):
        graph = sw.import_model(model, batch=2, seq=4)
    assert "experts" not in {node["op"] for node in ops_of(graph)}


def test_the_planner_dispatches_to_the_experts_of_a_large_model():
    config = hf.Qwen3MoeConfig(num_hidden_layers=2, vocab_size=1000)
    with torch.device("meta"):
        model = hf.Qwen3MoeForCausalLM(config).bfloat16()
    graph = sw.import_model(model, batch=8, seq=1024, mesh=sw.Mesh([8]))
    plan = sw.autoshard(graph, sw.Cluster("h100"))
    assert plan.given["model.layers.0.mlp.experts.down_proj"].placements == ("S(0)",)
    assert any(step.kind == "dispatch" for step in plan.steps)
    assert plan.estimate.seconds < 1.01 * plan.lower_bound
    assert sw.verify(plan, shrink=True).ok


def test_a_balance_loss_keeps_the_batch_whole():
    with pytest.raises(ValueError, match=r"microbatches is 2, but .* couples the samples"):
        sw.propagate(imported("mixtral")[2].on(MESHES[0]), microbatches=2)


def test_tokens_are_dispatched_in_each_micro_batch_of_a_pipeline():
    model, inputs, graph = imported("deepseek")
    layers = [node["name"] for node in ops_of(graph) if node["op"] == "experts"]
    ways = {node + end: "t@e" for node in layers for end in ("", ".backward")}
    stage = graph.on(sw.Mesh([2]), strategies=ways)
    plan = sw.autoshard(stage, sw.Cluster("a100", cards=4), stages=2, microbatches=3)
    assert_match(run(plan, torch_arrays(model, inputs)), torch_step(model, inputs))
    assert_verifies(plan)
