"""The expert layers of `transformers`, as one op for the length of an export."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

# What a class says of itself by `use_experts_implementation`, where `experts` can stand for it.
_TRAITS = {"has_gate": True, "has_bias": False, "is_concatenated": True}

torch.library.define(
    "shardwise::experts",
    "(Tensor x, Tensor ids, Tensor weights, Tensor gate_up, Tensor down) -> Tensor",
)
torch.library.register_fake("shardwise::experts", lambda x, *_: x.new_empty(x.shape))


def _is_plain(module: Any) -> bool:
    if any(getattr(module, name, None) is not wanted for name, wanted in _TRAITS.items()):
        return False
    if any(
        getattr(module, name, False) for name in ("has_post_expert_norm", "_is_expert_parallel")
    ):
        return False
    # Its gate may be any code, and some clamp large values.
    sizes = torch.logspace(-3, 6, 40, dtype=torch.float64)
    gate, up = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2).T.view(2, -1, 8)
    try:
        found = module._apply_gate(torch.cat([gate, up], -1))
        return bool(torch.allclose(found, torch.nn.functional.silu(gate) * up, 1e-9, 1e-12))
    except Exception:  # It is the model's own code, on tensors that it may not take.
        return False


def _forward(module: Any) -> Any:
    def forward(hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        stacks = [
            x.mT if module.is_transposed else x for x in (module.gate_up_proj, module.down_proj)
        ]
        x = hidden_states.to(stacks[0].dtype)
        out = torch.ops.shardwise.experts(x, top_k_index, top_k_weights, *stacks)
        return out.to(hidden_states.dtype)

    return forward


@contextlib.contextmanager
def whole_experts(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module in filter(_is_plain, model.modules()):
            undo.enter_context(mock.patch.object(module, "forward", _forward(module)))
        yield
