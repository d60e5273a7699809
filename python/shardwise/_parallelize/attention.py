"""Attention by the framework's fused kernel, wherever a rank has all the keys."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from .._frameworks.call import Call, Operand
from .._frameworks.layer import Tensor
from .device import OPS, TrainingDevice, by_name, indices, is_empty, places, serves


def _band(
    device: TrainingDevice, call: Call, q: Operand, k: Operand, is_alone: bool
) -> tuple[bool, Tensor]:
    """Whether the kernel's causal flag will do, and otherwise which keys each query sees."""
    attrs, layer = call.attrs, device.layer
    own = k.whole[1] - q.whole[1] if attrs["align_to_last_key"] else 0
    positions = indices(q.ranges[1]) + own
    window = attrs["window"]
    if window is not None and np.abs(positions[[0, -1], None] - [0, k.whole[1] - 1]).max() < window:
        window = None
    is_square = is_alone and np.array_equal(positions, range(k.whole[1]))
    if window is None and (not attrs["causal"] or is_square):
        return attrs["causal"], None
    keys = layer.constant(np.arange(k.whole[1]), "int32").reshape([1, 1, 1, -1])

    def edge(distance: int) -> Tensor:
        return layer.constant(positions + distance, "int32").reshape([1, 1, -1, 1])

    seen = layer("less_equal", keys, edge(0 if attrs["causal"] else window - 1))
    if window is not None:
        seen = layer("bitwise_and", seen, layer("less_than", edge(-window), keys))
    return False, seen


def _mask(device: TrainingDevice, seen: Tensor, given: Operand | None, dtype: str) -> Tensor:
    """What is added to the scores, if anything."""
    layer, added = device.layer, None
    if given is not None:
        mask = given.shard.tensor.reshape([1] * (4 - len(given.shape)) + list(given.shape))
        if given.dtype != "bool":
            added = layer.cast(mask, dtype)
        else:
            seen = mask if seen is None else layer("bitwise_and", seen, mask)
    if seen is None:
        return added
    return layer.where(seen, layer.number(0, dtype, 4) if added is None else added, -np.inf)


@serves(OPS, "attention attention_grad")
def _attention(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    named, first, own = by_name(calls), calls[0], device.framework
    rate = first.attrs["dropout_p"] if first.attrs["training"] else 0.0
    if (
        is_empty(calls)
        or {"stats", "attn_mask_grad"} & {*named}
        or (rate and not device.draws_alike)
    ):
        return False
    q, k = named["q"], named["k"]
    given = named.get("attn_mask")
    causal, seen = _band(device, first, q, k, given is None)
    heads = places(k, 2)[indices(q.ranges[2]) // (q.whole[2] // k.whole[2])]
    is_grouped = np.array_equal(heads, np.repeat(range(k.shape[2]), q.shape[2] // k.shape[2]))
    inputs = [
        _mask(device, seen, given, q.dtype),
        None if is_grouped else device.layer.constant(heads, "int64"),
    ]
    inputs += [named[name].tensor for name in ("q", "k", "v", "out_grad") if name in named]
    seed, scale = device.seed_of(first) if rate else 0, first.constants[0]
    made = [call.output.name for call in calls]

    def run(
        mask: Tensor, heads: Tensor, q: Tensor, k: Tensor, v: Tensor, *grad: Tensor
    ) -> list[Tensor]:
        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if heads is not None:
                k, v = (own.select(x, heads, 2) for x in (k, v))
            return own.attention(q, k, v, mask, causal, scale, rate)

        with own.seeded(seed) if rate else contextlib.nullcontext():
            if not grad:
                return [attend(q, k, v)]
            grads = dict(
                zip(
                    ("q_grad", "k_grad", "v_grad"),
                    own.gradients(attend, [q, k, v], *grad),
                    strict=True,
                )
            )
        return [grads[name] for name in made]

    return device.apply(run, inputs, [call.output for call in calls])
