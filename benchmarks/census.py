"""Tries a small config of every causal language model of transformers, and counts those that import
with no op left to the framework, and give autograd's loss and gradients with a split batch."""

import logging
import multiprocessing
import signal
import warnings
from collections import defaultdict
from typing import Any

import numpy as np
import torch
import transformers
from measure import parser, row, table
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

import shardwise as sw

VOCABULARY, MOST_PARAMETERS, MOST_SECONDS = 50, 3e7, 90
SIZES = {
    0: "pad_token_id",
    1: "bos_token_id decoder_start_token_id first_k_dense_replace n_group topk_group",
    2: "eos_token_id num_hidden_layers num_layers decoder_layers encoder_layers "
    "num_experts_per_tok moe_k moe_topk",
    4: "num_attention_heads num_key_value_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "rotary_dim sliding_window",
    8: "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank",
    16: "moe_intermediate_size shared_expert_intermediate_size",
    32: "hidden_size d_model embedding_size word_embed_proj_dim max_position_embeddings",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size",
    VOCABULARY: "vocab_size",
}
UNBUILT, UNEXPORTED = "no small config runs", "does not export"


def small(kind: Any) -> Any:
    default = kind()
    fields: dict[str, Any] = {
        name: size
        for size, names in SIZES.items()
        for name in names.split()
        if isinstance(getattr(default, name, ()), int | None)
        and not isinstance(getattr(kind, name, None), property)
    }
    for name, value in default.to_dict().items():
        if isinstance(value, float) and ("drop" in name or "jitter" in name):
            fields[name] = 0.0
    for name in kind.sub_configs:
        if getattr(default, name, None) is not None:
            fields[name] = small(type(getattr(default, name)))
    return kind(**fields)


def trained(name: str) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """A model, its inputs, and the loss and gradients."""
    kind = getattr(transformers, CLASSES[name])
    config = small(kind.config_class)
    config.is_decoder = True
    with torch.device("meta"):
        if kind(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
    torch.manual_seed(0)
    model = kind(config).float().train()
    for weight in model.parameters():
        # Zeros would hide a term, and leave a router's choice to PyTorch's order of ties.
        if not weight.any():
            weight.data.normal_(std=0.02)
    ids = torch.randint(3, VOCABULARY, (2, 8))
    inputs = {"input_ids": ids, "labels": ids.clone()}
    loss = model(**inputs, use_cache=False).loss
    loss.backward()
    grads = {f"{n}.grad": x.grad for n, x in model.named_parameters() if x.grad is not None}
    if not all(x.isfinite().all() for x in grads.values()):
        raise ValueError("its own gradients are not finite")
    return model, inputs, {"loss": loss.detach(), **grads}


def compare(model: Any, inputs: dict[str, Any], expected: dict[str, Any]) -> tuple[str, str]:
    named = [*model.named_parameters(), *model.named_buffers(), *inputs.items()]
    arrays = {name: x.detach().numpy() for name, x in named} | {"loss.grad": 1}
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Shardwise has no rule")
        graph = sw.import_model(model, inputs, mesh=sw.Mesh([2]), layouts={"input_ids": "S(0)"})
    plan = sw.propagate(graph)
    ours = dict(sw.run(plan, {name: arrays[name] for name in plan.given.names}).outputs.items())
    floor = 1e-3 * max(float(x.abs().max()) for x in expected.values() if x.numel())
    for name, x in expected.items():
        scale = max(np.abs(x.numpy()).max(initial=0), floor)
        if not np.allclose(ours.get(name, 0), x.numpy(), 0, 2e-4 * scale):
            return "differs", name
    left = [str(w.message) for w in caught if "Shardwise has no rule" in str(w.message)]
    if left:
        return "matches, with ops left to the framework", " ".join(left[0].splitlines()[1:])
    return "matches", ""


def time_out(*_: object) -> None:
    raise TimeoutError(f"it takes over {MOST_SECONDS} s")


def attempt(name: str) -> tuple[str, str, str]:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, time_out)
    signal.alarm(MOST_SECONDS)
    outcome = UNBUILT
    try:
        step = trained(name)
        outcome = "is refused"
        return name, *compare(*step)
    except Exception as error:  # Whatever a model's own code raises.
        return name, UNEXPORTED if UNEXPORTED in str(error) else outcome, repr(error)
    finally:
        signal.alarm(0)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("names", nargs="*", metavar="MODEL_TYPE")
    args = arguments.parse_args()
    found = defaultdict(list)
    with multiprocessing.get_context("spawn").Pool() as pool:
        names = args.names or (["llama"] if args.quick else list(CLASSES))
        for name, outcome, detail in pool.imap_unordered(attempt, names):
            print(f"{name}: {outcome}. {detail[:200]}", flush=True)
            found[outcome].append(name)
    table(f"transformers {transformers.__version__}", "outcome", "models", "which")
    for outcome, names in sorted(found.items()):
        row(outcome, len(names), ", ".join(sorted(names)) * (outcome != "matches"))
