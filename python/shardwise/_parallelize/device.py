"""The device on which a rank trains: the framework's own kernels, and our bodies for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._frameworks.call import Call, Operand, Ranges, Shard
from .._frameworks.device import FrameworkDevice
from .._frameworks.layer import DTYPES, Tensor
from .._frameworks.tuned import contract
from .framework import Framework
from .trace import Trace

Kernel = Callable[["TrainingDevice", Sequence[Call]], bool]
# By op, for all its stages at once, and by kernel. They say whether they took the call.
OPS: dict[str, Kernel] = {}
KERNELS: dict[str, Kernel] = {}


def serves(table: dict[str, Kernel], names: str) -> Callable[[Kernel], Kernel]:
    def add(kernel: Kernel) -> Kernel:
        table.update(dict.fromkeys(names.split(), kernel))
        return kernel

    return add


def by_name(calls: Sequence[Call]) -> dict[str, Operand]:
    return {x.name: x for call in calls for x in (*call.present, call.output)}


def is_empty(calls: Sequence[Call]) -> bool:
    return any(x.shard.size == 0 for x in by_name(calls).values())


def indices(ranges: Ranges) -> NDArray[np.int64]:
    return np.concatenate([np.arange(*pair) for pair in [(0, 0), *ranges]])


def places(operand: Operand, dim: int) -> NDArray[np.int64]:
    """For each global index along `dim`, its place in the shard, or -1."""
    table = np.full(operand.whole[dim], -1)
    table[indices(operand.ranges[dim])] = np.arange(operand.shape[dim])
    return table


class TrainingDevice(FrameworkDevice):
    """With a `trace`, its shards hold symbols."""

    def __init__(self, framework: Framework, trace: Trace | None = None) -> None:
        self.framework, self.trace = framework, trace
        self.layer = trace.layer if trace else framework.layer
        self.name, self.cards, self.card_names = (
            self.layer.name,
            self.layer.cards,
            [self.layer.name],
        )
        self.dtypes = set(DTYPES)
        self.kernels = dict.fromkeys(["contract", *KERNELS], self.dtypes)
        self.fused_ops = set(OPS)
        self.arithmetic = ("ieee", 0.0, True)  # type: ignore[assignment]
        # Whether each call with the seed of the one at hand has the same shards.
        self.draws_alike = False

    def holding(self, tensor: Tensor, dtype: str) -> Shard:
        shard = self.allocate(0, dtype, math.prod(tensor.shape))
        shard.tensor = tensor
        return shard

    def seed_of(self, call: Call) -> int:
        """Replicas get the same one."""
        starts = [ranges[0][0] for ranges in call.present[0].ranges]
        return hash((call.attrs["seed"], *starts)) % 2**63

    def call(
        self,
        function: Callable[..., Sequence[Tensor]],
        arguments: Sequence[Any],
        types: Sequence[tuple[str, int]],
    ) -> Sequence[Tensor]:
        """`function` gets real tensors, and makes new ones. They come back flat, in `types`."""
        real = self.framework.layer

        def flat(*given: Any) -> list[Tensor]:
            return [
                real.cast(x, dtype).reshape([size]).contiguous()
                for x, (dtype, size) in zip(function(*given), types, strict=True)
            ]

        return self.trace.opaque(flat, arguments, types) if self.trace else flat(*arguments)

    def apply(
        self,
        function: Callable[..., Sequence[Tensor]],
        arguments: Sequence[Any],
        results: Sequence[Operand],
    ) -> bool:
        made = self.call(function, arguments, [(x.dtype, x.shard.size) for x in results])
        for result, tensor in zip(results, made, strict=True):
            result.shard.tensor = tensor
        return True

    def launch(self, fields: tuple[Any, ...]) -> None:
        call = Call(*fields)
        if call.kernel == "contract":
            contract(call)
        elif is_empty([call]) or not KERNELS[call.kernel](self, [call]):
            call.run_body()

    def launch_fused(self, op: str, stages: Sequence[tuple[Any, ...]]) -> bool:
        return OPS[op](self, [Call(*fields) for fields in stages])
