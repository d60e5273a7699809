"""A rank's buffers, and a kernel's arguments: exec/device.h as Python sees it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays import numpy_dtype
from .layer import SMALL_INTEGERS, Layer, Tensor

Sizes: TypeAlias = tuple[int, ...]
Labels: TypeAlias = tuple[int, ...]
Ranges: TypeAlias = Sequence[tuple[int, int]]  # Of global indices, with starts and ends.
Region: TypeAlias = Sequence[Ranges]  # By dim.


class Shard:
    """A flat run of elements on one card."""

    __slots__ = ("_tensor", "card", "dtype", "layer", "size")

    def __init__(self, layer: Layer, card: int, dtype: str, size: int) -> None:
        self.layer = layer
        self.card = card
        self.dtype = dtype
        self.size = size
        self._tensor: Tensor = None

    @property
    def tensor(self) -> Tensor:
        """Flat and contiguous. Most shards are given one whole, so it is allocated late."""
        if self._tensor is None:
            with self.layer.on(self.card):
                self._tensor = self.layer.empty(self.size, self.dtype)
        return self._tensor

    @tensor.setter
    def tensor(self, value: Tensor) -> None:
        self._tensor = value.reshape([self.size]).contiguous()

    def download(self) -> NDArray[Any]:
        if self.size == 0:
            return np.empty(0, numpy_dtype(self.dtype))
        with self.layer.on(self.card):
            return self.layer.download(self.tensor)


@functools.lru_cache(maxsize=4096)
def _arrangement(
    shape: Sizes, labels: Labels, order: Labels
) -> tuple[list[int], list[int] | None, list[int]]:
    """A reshape, a transpose if one is needed, and a second reshape."""
    sizes = {label: size for label, size in zip(labels, shape, strict=True) if size != 1}
    own = list(sizes)
    perm = [own.index(label) for label in order if label in sizes]
    final = [sizes.get(label, 1) for label in order] or [1]
    return list(sizes.values()), None if perm == sorted(perm) else perm, final


def arrange(layer: Layer, tensor: Tensor, shape: Sizes, labels: Labels, order: Labels) -> Tensor:
    """With a dim for each factor of `order`, of size 1 where `labels` lacks it."""
    first, perm, final = _arrangement(shape, labels, order)
    if perm is not None:
        tensor = layer("transpose", tensor.reshape(first), perm)
    return tensor.reshape(final)


class Operand(NamedTuple):
    """One rank's shard of a kernel's input or output."""

    shard: Shard
    name: str
    shape: Sizes
    labels: Labels  # The factors of each dim in turn, or -1 for a dim without one.
    extents: Sizes  # Their local sizes.
    whole: Sizes  # The global shape.
    ranges: Region

    @property
    def dtype(self) -> str:
        return self.shard.dtype

    @property
    def tensor(self) -> Tensor:
        return self.shard.tensor.reshape(list(self.shape) or [1])

    @property
    def sizes(self) -> dict[int, int]:
        """By factor, without those of size 1."""
        return {f: size for f, size in zip(self.labels, self.extents, strict=True) if size != 1}

    def along(self, order: Labels) -> Tensor:
        """With a dim for each factor of `order`. A factor on two dims reads the diagonal."""
        layer, tensor, sizes = self.shard.layer, self.shard.tensor, self.sizes
        shape, labels = self.extents, self.labels
        if self.dtype in SMALL_INTEGERS:
            tensor = layer.widen(tensor)
        if math.prod(sizes.values()) != self.shard.size:
            tensor = layer.select(tensor, self._diagonal())
            shape, labels = tuple(sizes.values()), tuple(sizes)
        return arrange(layer, tensor, shape, labels, order)

    def _diagonal(self) -> list[int]:
        places = [0]
        for factor, size in self.sizes.items():
            dims = [d for d, label in enumerate(self.labels) if label == factor]
            stride = sum(math.prod(self.shape[d + 1 :]) for d in dims)
            places = [place + i * stride for place in places for i in range(size)]
        return places

    def store(self, value: Tensor) -> None:
        """Makes `value`, which is in row-major order, this output. It is rounded here."""
        self.shard.tensor = self.shard.layer.cast(value, self.dtype)


class Call:
    """One stage of an op on one rank."""

    def __init__(
        self,
        kernel: str,
        inputs: Sequence[tuple[Any, ...] | None],
        output: tuple[Any, ...],
        attrs: dict[str, Any],
        constants: tuple[float, ...],
        run_body: Callable[[], None],
    ) -> None:
        self.kernel = kernel
        self.present = [Operand._make(fields) for fields in inputs if fields]
        self.output = Operand._make(output)
        self.run_body = run_body
        self.attrs = attrs
        self.constants = constants
        self.layer = self.output.shard.layer
