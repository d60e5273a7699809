"""The steps that move a tensor, by the framework's collectives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core import TensorSpec
from .._frameworks.call import Shard, Sizes
from .._frameworks.layer import Tensor, accumulator
from .device import TrainingDevice
from .framework import Framework, Group
from .trace import Constants, Trace, Traced

Copies = Sequence[tuple[Sizes, int, Sizes, int, Sizes]]
_REDUCTIONS = {"avg": "sum", "any": "max", "all": "min"}
_ON_BOOLS = {"sum": "max", "prod": "min"}


class Passage(NamedTuple):
    """As in train/passage.h."""

    collective: str
    axes: tuple[int, ...]
    sent: list[int]
    received: list[int]
    packed: Copies
    unpacked: Copies
    kept: Copies
    terms: int
    fill: NDArray[Any]
    reduce: str


def _carrier(dtype: str) -> str:
    """Collectives lack these two."""
    return {"bool": "uint8", "int16": "int32"}.get(dtype, dtype)


def _gathered(
    device: TrainingDevice, dtype: str, size: int, fill: Any, *sources: tuple[Shard, Copies]
) -> Shard:
    target = device.allocate(0, dtype, size)
    if sum(math.prod(copy[0]) for _, copies in sources for copy in copies) < size:
        device.fill(target, fill)
    for source, copies in sources:
        for shape, start, strides, *there in copies:
            device.copy((source, start, shape, strides), (target, there[0], shape, there[1]))  # type: ignore[arg-type]
    return target


class Move:
    """`start` leaves a pair of the collective and the shard, which `finish` takes."""

    def __init__(
        self,
        own: Framework,
        constants: Constants,
        passage: Passage,
        target: TensorSpec,
        sizes: Sizes,
    ) -> None:
        self.own, self.passage, self.dtype = own, passage, target.dtype
        self.count = math.prod(target.mesh.shape[axis] for axis in passage.axes)
        self.group = own.group(target.mesh, passage.axes) if passage.collective else None
        reduce = _REDUCTIONS.get(passage.reduce, passage.reduce)
        self.reduce = _ON_BOOLS.get(reduce, reduce) if self.dtype == "bool" else reduce
        self.pack = self._pack(Trace(constants), sizes[0])
        self.unpack = self._unpack(Trace(constants), *sizes)

    def _pack(self, trace: Trace, size: int) -> Traced:
        device, dtype, passage = TrainingDevice(self.own, trace), self.dtype, self.passage
        shard = device.holding(trace.input(dtype, size), dtype)
        packed = _gathered(device, dtype, sum(passage.sent), 0, (shard, passage.packed))
        return trace.finish([trace.layer.cast(packed.tensor, _carrier(dtype))])

    def _unpack(self, trace: Trace, before: int, after: int) -> Traced:
        device, dtype, passage = TrainingDevice(self.own, trace), self.dtype, self.passage
        shard = device.holding(trace.input(dtype, before), dtype)
        arrived = trace.layer.cast(trace.input(_carrier(dtype), sum(passage.received)), dtype)
        if passage.reduce == "avg" and passage.collective in ("all_reduce", "reduce_scatter"):
            arrived = arrived / trace.layer.constant(self.count, dtype)
        sources = (device.holding(arrived, dtype), passage.unpacked), (shard, passage.kept)
        result = terms = _gathered(device, dtype, after * passage.terms, passage.fill, *sources)
        if terms.size > after:
            device.combine(passage.reduce, terms, result := device.allocate(0, dtype, after))
        return trace.finish([result.tensor])

    def start(self, constants: list[Tensor], x: Tensor) -> Sequence[Any]:
        own, passage = self.own, self.passage
        if not passage.collective:
            return ((None, x),)
        (packed,) = self.pack.run(constants, x)
        if passage.collective == "all_to_all":
            pending = own.all_to_all(packed, passage.sent, passage.received, self.group)
        elif passage.collective == "all_gather":
            pending = own.all_gather(packed, self.group)
        else:
            pending = getattr(own, passage.collective)(packed, self.reduce, self.group)
        return ((pending, x if passage.kept else None),)

    def finish(self, constants: list[Tensor], started: tuple[Any, Tensor]) -> Sequence[Tensor]:
        pending, x = started
        return self.unpack.run(constants, x, x if pending is None else self.own.wait(pending))

    def at_once(self, constants: list[Tensor], x: Tensor) -> Sequence[Tensor]:
        return self.finish(constants, *self.start(constants, x))


class Dispatch(NamedTuple):
    axes: tuple[int, ...]
    ids: int  # Its place among the unit's reads.
    # The rows' widths, by such places and by the complements of those among its writes.
    moved: dict[int, int]
    rows: int  # Of the rank's own.
    choices: int


def dispatched(
    own: Framework,
    dispatch: Dispatch,
    group: Group,
    routes: Callable[[NDArray[Any]], Sequence[Sequence[Sequence[int]]]],
    launch: Callable[..., list[Tensor]],
) -> Callable[..., list[Tensor]]:
    """`launch` on the rows that this rank serves, between their ways there and back."""
    layer, widths = own.layer, dispatch.moved

    def trade(x: Tensor, sent: Sequence[Any], taken: Sequence[Any], width: int) -> Tensor:
        counts = ([len(rows) * width for rows in side] for side in (sent, taken))
        return own.all_to_all(x.reshape([-1]), *counts, group)  # type: ignore[call-arg]

    def pick(x: Tensor, rows: Tensor, width: int) -> Tensor:
        if width * rows.shape[0] == 0:
            return layer.empty(0, layer.dtype(x))
        return own.rows(x.reshape([-1, width]), rows).reshape([-1])

    def run(draw: Tensor, *given: Tensor) -> list[Tensor]:
        reads = list(given)
        sent, served = routes(layer.download(reads[dispatch.ids]))
        own_rows, their_rows = (
            layer.upload(np.concatenate(side).astype(np.int64), "int64") for side in (sent, served)
        )
        there = {
            i: trade(pick(reads[i], own_rows, widths[i]), sent, served, widths[i])
            for i in dispatch.moved
            if i >= 0
        }
        reads[dispatch.ids] = pick(reads[dispatch.ids], their_rows, dispatch.choices)
        for i in list(there):
            reads[i] = own.wait(there.pop(i))
        writes = launch(draw, *reads)
        del reads
        for i in (i for i in dispatch.moved if i < 0):
            terms, dtype = (
                own.wait(trade(writes[~i], served, sent, widths[i])),
                layer.dtype(writes[~i]),
            )
            total = own.zeros([dispatch.rows, widths[i]], accumulator(dtype))
            if terms.shape[0] > 0:
                total = own.add_rows(total, own_rows, layer.widen(terms).reshape([-1, widths[i]]))
            writes[~i] = layer.cast(total, dtype).reshape([-1])
        return writes

    return run
