"""Experts, one at a time on the rows that chose it. After a dispatch a rank has only those."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._frameworks.call import Call, Operand
from .._frameworks.layer import Tensor, accumulator
from .device import OPS, TrainingDevice, by_name, places, serves


def _choosers(ids: Operand, gate_up: Operand) -> Iterator[tuple[int, NDArray[Any]]]:
    """Each of the rank's experts, with the places in `ids` that name it."""
    chosen, count = ids.shard.download(), gate_up.whole[0]
    if len(wrong := chosen[(chosen < 0) | (chosen >= count)]):
        raise ValueError(f"ids holds {wrong[0]}, but must be from 0 to {count - 1}")
    local = places(gate_up, 0)[chosen]
    order = np.argsort(local, kind="stable")
    edges = np.searchsorted(local[order], np.arange(gate_up.shape[0] + 1))
    for expert in np.flatnonzero(np.diff(edges) if gate_up.shard.size else []):
        yield int(expert), order[edges[expert] : edges[expert + 1]]


@serves(OPS, "experts experts_grad")
def _experts(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    named, own, layer = by_name(calls), device.framework, device.layer
    choosers = list(_choosers(named["ids"], named["gate_up"]))
    k, h, f = named["ids"].shape[1], named["x"].shape[1], named["gate_up"].shape[1] // 2
    rows, dtype = named["ids"].shard.size // max(k, 1), named["x"].dtype
    if k == 0:  # Nothing tells the rows but x.
        rows = named["x"].shard.size // max(h, 1)
    shapes = {"out": [rows, h], "x_grad": [rows, h], "weights_grad": [rows * k]}
    totals = {}
    for call in calls:
        out = call.output
        shape = shapes.get(out.name, list(out.shape))
        out.shard.size = int(np.prod(shape))
        totals[out.name] = own.zeros(
            shape, accumulator(out.dtype) if out.name in shapes else out.dtype
        )

    def times(x: Tensor, y: Tensor) -> Tensor:
        return layer("matmul", x, y)

    def add(name: str, where: Tensor, terms: Tensor) -> None:
        totals[name] = own.add_rows(
            totals[name], where, layer.cast(terms, layer.dtype(totals[name]))
        )

    for expert, where in choosers:
        choices, tokens = (layer.constant(where // n, "int64") for n in (1, k))
        x = own.rows(named["x"].shard.tensor.reshape([rows, h]), tokens)
        gate_up = named["gate_up"].tensor[expert]
        down = named["down"].tensor[expert] if "down" in named else None
        weights = None
        if "weights" in named:
            weights = layer.cast(
                own.rows(named["weights"].shard.tensor, choices), accumulator(dtype)
            )
            weights = weights.reshape([-1, 1])
        both = layer.widen(times(x, gate_up.T))
        gate, up = both[:, :f], both[:, f:]
        active = own.activations["silu"](gate)
        hidden = active * up
        if "out" in totals:
            add("out", tokens, times(layer.cast(hidden * weights, dtype), down.T))  # type: ignore[union-attr]
            continue
        grad = own.rows(named["out_grad"].shard.tensor.reshape([rows, h]), tokens)
        if "down_grad" in totals:
            totals["down_grad"][expert] = times(grad.T, layer.cast(hidden * weights, dtype))
        if down is None:
            continue
        slope = layer.widen(times(grad, down))
        if "weights_grad" in totals:
            add("weights_grad", choices, (slope * hidden).sum(1))
        if weights is None:
            continue
        slope = slope * weights
        halves = [own.activations["silu_grad"](gate, slope * up), slope * active]
        both = layer.cast(own.concat(halves, 1), dtype)
        if "x_grad" in totals:
            add("x_grad", tokens, times(both, gate_up))
        if "gate_up_grad" in totals:
            totals["gate_up_grad"][expert] = times(both.T, x)
    for call in calls:
        call.output.store(totals[call.output.name])
    return True
