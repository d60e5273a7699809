"""Watches PyTorch's optimizers, which only global hooks can find."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._frameworks.layer import Tensor
from .torch_framework import REPLACED
from .weights import Weights


def _parameters(optimizer: Any) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def _refuse_replaced(optimizer: Any, *_: Any) -> None:
    if any(hasattr(x, REPLACED) for x in _parameters(optimizer)):
        raise RuntimeError(
            "the optimizer has parameters that parallelize has replaced, and would train nothing; "
            "make the optimizer after parallelize"
        )


def _count_writes(weights: Weights, optimizer: Any, *_: Any) -> None:
    """Foreach and fused steps leave a DTensor's version alone, so autograd would miss them."""
    ours = {id(kept.get()) for kept in weights.all}
    written = [x for x in _parameters(optimizer) if id(x) in ours and x.grad is not None]
    torch.autograd.graph.increment_version([*written, *map(weights.own.local, written)])


def _outdate_copies(weights: Weights, optimizer: Any, *_: Any) -> None:
    written = [x for x in _parameters(optimizer) if x.grad is not None]
    weights.outdate(written, ["__create_write_items__", "__reduce_ex__"])


def _follow_state(weights: Weights) -> Any:
    """An optimizer's state is permuted as its parameter is, so its state dict needs the same care.

    State from before its first step here is in the true order.
    """
    known: weakref.WeakSet[Any] = weakref.WeakSet()

    def convert(optimizer: Any, state: Any, keys: Any, is_leaving: bool) -> Any:
        holders = {id(kept.get()): kept.holder for kept in weights.permuted}
        made = {}
        for key, parameter in zip(keys, _parameters(optimizer), strict=False):
            if (holder := holders.get(id(parameter))) and key in state:
                shape = holder.held.shape if is_leaving else holder.spec.shape
                change: Callable[[Tensor], Tensor] = (
                    holder.to_saved if is_leaving else lambda x, h=holder: h.wrap(h.shard_of(x))  # type: ignore[misc]
                )
                made[key] = {
                    name: change(x) if torch.is_tensor(x) and x.shape == shape else x
                    for name, x in state[key].items()
                }
        return made

    def converted(is_leaving: bool) -> Callable[[Any, Any], Any]:
        def hook(optimizer: Any, saved: Any) -> Any:
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            return saved | {
                "state": saved["state"] | convert(optimizer, saved["state"], keys, is_leaving)
            }

        return hook

    def before_step(optimizer: Any, *_: Any) -> None:
        if optimizer not in known:
            keys = _parameters(optimizer)
            if not {*map(id, keys)} & {id(kept.get()) for kept in weights.permuted}:
                return
            known.add(optimizer)
            optimizer.state.update(convert(optimizer, optimizer.state, keys, False))
            optimizer.register_state_dict_post_hook(converted(True))
            optimizer.register_load_state_dict_pre_hook(converted(False))
        elif weights.settle():
            raise RuntimeError(
                "the gradients are from before the checkpoint; call load_state_dict once it is read"
            )

    return register_optimizer_step_pre_hook(before_step)


def follow_optimizers(weights: Weights) -> None:
    """For as long as the weights live."""
    proxy = weakref.proxy(weights)
    hooks = [
        register_optimizer_step_pre_hook(_refuse_replaced),
        register_optimizer_step_post_hook(functools.partial(_count_writes, proxy)),
    ]
    if weights.permuted:
        hooks.append(_follow_state(proxy))
        hooks.append(register_optimizer_step_post_hook(functools.partial(_outdate_copies, proxy)))
    for hook in hooks:
        weakref.finalize(weights, hook.remove)
