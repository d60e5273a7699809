"""Lets Paddle's optimizers save and load the state of parameters that lie by a plan.

That state is permuted as its parameter is, so its keys end in the layout, and load under no other.
An optimizer has no hooks for this, so the methods of their base class are wrapped.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.optimizer import Optimizer

from .weights import Weights

_MARK, _KNOWN, _HELD = "_shardwise_mark", "_shardwise_known", "@held:"
_state_dict, _set_state_dict = Optimizer.state_dict, Optimizer.set_state_dict
_apply_optimize = Optimizer._apply_optimize
_followed: weakref.WeakSet[Weights] = weakref.WeakSet()


def _parameters(optimizer: Any) -> list[Any]:
    groups = optimizer._parameter_list or ()
    return [x for one in groups for x in (one["params"] if isinstance(one, dict) else [one])]


def _owner(key: str, marks: Mapping[str, str]) -> str:
    """The name of the parameter whose state that is, or none."""
    while key and key not in marks:
        key = key.rpartition("_")[0]
    return key


def _marks(optimizer: Any) -> dict[str, str]:
    """By name, for each of its parameters that lies by a plan. One in the true order has ''."""
    marks = {x.name: getattr(x, _MARK) for x in _parameters(optimizer) if hasattr(x, _MARK)}
    known = getattr(optimizer, _KNOWN, {})
    if marks != known:
        for key in _state_dict(optimizer):
            if (name := _owner(key, marks)) and marks[name] != known.get(name, ""):
                raise ValueError(
                    f"the optimizer has state from before parallelize permuted {name}; "
                    "make a new one"
                )
        setattr(optimizer, _KNOWN, marks)
    return marks


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> dict[str, Any]:
    return {
        rename(key): _renamed(x, rename) if key == "master_weights" else x
        for key, x in state.items()
    }


def _save(optimizer: Any) -> Any:
    marks = _marks(optimizer)
    if not any(marks.values()):
        return _state_dict(optimizer)
    return _renamed(_state_dict(optimizer), lambda key: key + marks.get(_owner(key, marks), ""))


def _is_distributed(x: Any) -> bool:
    return isinstance(x, paddle.Tensor) and bool(x.is_dist())


def _load(optimizer: Any, state_dict: Any) -> None:
    def unmarked(key: str) -> str:
        bare = key.partition(_HELD)[0]
        if not (name := _owner(bare, marks)):
            return key
        if key != bare + marks[name]:
            raise ValueError(
                f"the optimizer's state {key} was saved under another layout; "
                f"this one takes {bare + marks[name]}"
            )
        return bare

    if marks := _marks(optimizer):
        state_dict = _renamed(state_dict, unmarked)
        # State starts whole, until a step splits it, and a whole tensor takes no distributed value.
        split = {key for key, x in _state_dict(optimizer).items() if _is_distributed(x)}
        state_dict |= {
            key: dist.unshard_dtensor(x).clone()
            for key, x in state_dict.items()
            if _is_distributed(x) and key not in split
        }
    _set_state_dict(optimizer, state_dict)


def _step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if any(_marks(optimizer).values()):
        written = [x for x in _parameters(optimizer) if not x.stop_gradient]
        for weights in _followed:
            weights.outdate(written, ["_is_initialized", "__reduce_ex__"])
    return _apply_optimize(optimizer, *args, **kwargs)


def follow_optimizers(weights: Weights) -> None:
    _followed.add(weights)
    for kept in weights.all:
        spec = kept.holder.spec
        mark = f"{_HELD}{','.join(spec.placements)}{spec.mesh.shape}"
        setattr(kept.get(), _MARK, mark if kept.holder.is_permuted else "")
    Optimizer.state_dict, Optimizer._apply_optimize = _save, _step
    Optimizer.set_state_dict = Optimizer.load_state_dict = _load
