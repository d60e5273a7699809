"""exec/device.h over a layer. bindings/device.cc calls it."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from .arithmetic import arithmetic_of, fused_gelu_of, long_product_error
from .call import Call, Shard, Sizes
from .fused import FUSED, is_listed
from .layer import DTYPES, FLOATS, SMALL_INTEGERS, Box, Layer, Tensor, accumulator
from .loops import Input, Instruction, Loop
from .tuned import KERNELS, launch

View: TypeAlias = tuple[Shard, int, Sizes, Sizes]  # With an offset, a shape and strides.

_MAX_SLICED_DIMS = 6  # Paddle's limit.


@functools.lru_cache(maxsize=1 << 14)
def _window(size: int, offset: int, shape: Sizes, strides: Sizes) -> tuple[list[int], Box] | None:
    """A shape for the whole buffer in which a view is a box, if there is one.

    Without its stride kernels, Paddle can slice but has no other kind of view.
    """
    dims = [(1, 1)]  # Sizes and strides from the innermost, merged where they are dense.
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if stride == math.prod(dims[-1]):
            dims[-1] = (dims[-1][0] * extent, dims[-1][1])
        elif extent > 1:
            dims.append((extent, stride))
    whole, box = [], []
    for extent, stride in reversed(dims):
        if stride <= 0 or size % stride != 0 or offset // stride + extent > size // stride:
            return None
        whole.append(size // stride)
        box.append(slice(offset // stride, offset // stride + extent))
        size, offset = stride, offset % stride
    return (whole, tuple(box)) if len(whole) <= _MAX_SLICED_DIMS else None


def _holds(layer: Layer, dtype: str) -> bool:
    # A card that would multiply a half type in float32 does not really have it.
    product = accumulator(dtype) if layer.kind == "cpu" else dtype
    if dtype in SMALL_INTEGERS and not layer.has("set_value_with_tensor", dtype):
        return False
    return layer.has("cast", dtype) and (dtype not in FLOATS or layer.has("matmul", product))


class FrameworkDevice:
    """Rank r is on `cards[r % len(cards)]`."""

    def __init__(self, layer: Layer, cards: Sequence[int], fused: bool) -> None:
        self.layer = layer
        self.name = layer.name
        # With one rank a process the layer has one card, and check_claim runs every rank there.
        self.cards = [card if card in layer.cards else layer.cards[0] for card in cards]
        self.card_names = [layer.card_name(card) for card in cards]
        self.dtypes = {dtype for dtype in DTYPES if _holds(layer, dtype)}
        if "float32" not in self.dtypes:
            raise ValueError(
                f"device {self.name!r} cannot be used: its cards list no cast or no matmul in "
                "float32; check XPU_BLACK_LIST and the build"
            )
        self.kernels = {name: {*k.dtypes} & self.dtypes for name, k in KERNELS.items()}
        self.kernels["contract"] = {
            dtype for dtype in self.kernels["contract"] if layer.has("matmul", accumulator(dtype))
        }
        self.fused_ops = set(FUSED) if fused else set()
        # Each op and dtype for which fused kernels were asked, and the card lists none.
        self.unfused = {
            (op, dtype)
            for op in self.fused_ops
            for dtype in FLOATS
            if not is_listed(layer, op, dtype)
        }
        self.long_product_error = long_product_error(layer)
        self.arithmetic = arithmetic_of(layer, self.long_product_error)
        if fused:
            # If the kernel raises, the sweep of its op will say so.
            with contextlib.suppress(Exception):
                layer.fused_gelu = fused_gelu_of(layer)

    def allocate(self, rank: int, dtype: str, size: int) -> Shard:
        return Shard(self.layer, self.cards[rank % len(self.cards)], dtype, size)

    def upload(self, rank: int, dtype: str, array: NDArray[Any]) -> Shard:
        shard = self.allocate(rank, dtype, array.size)
        if array.size > 0:
            with self.layer.on(shard.card):
                shard.tensor = self.layer.upload(array, dtype)
        return shard

    def download(self, shard: Shard) -> NDArray[Any]:
        return shard.download()

    def copy(self, source: View, target: View) -> None:
        layer, read, written = self.layer, source[0], target[0]
        dims = [dim for dim, size in enumerate(source[2]) if size != 1]
        orders = [sorted(dims, key=view[3].__getitem__, reverse=True) for view in (source, target)]
        origin, window = (
            _window(shard.size, offset, *(tuple(sizes[dim] for dim in order) for sizes in rest))
            for (shard, offset, *rest), order in zip((source, target), orders, strict=True)
        )
        if (
            origin is None
            or window is None
            or (orders[0] != orders[1] and len(dims) > _MAX_SLICED_DIMS)
        ):
            return self._copy_by_rows(source, target)
        size = math.prod(source[2])
        with layer.on(read.card):
            part = read.tensor
            if size < read.size:
                part = layer("slice", part.reshape(origin[0]), origin[1])
            if orders[0] != orders[1]:
                part = part.reshape([source[2][dim] for dim in orders[0]])
                part = layer("transpose", part, [*map(orders[0].index, orders[1])])
            if read.card != written.card:
                part = part.contiguous()
                # The copy waits for neither, and its target may be a block that was just freed.
                layer.synchronize(read.card)
                layer.synchronize(written.card)
        with layer.on(written.card):
            if read.card != written.card:
                part = layer.fetch(part)
            if size < written.size:
                part = part.reshape([side.stop - side.start for side in window[1]])
                part = layer(
                    "set_value_with_tensor", written.tensor.reshape(window[0]), window[1], part
                )
            written.tensor = part

    def _copy_by_rows(self, source: View, target: View) -> None:
        def row(view: View, index: int) -> View:
            shard, offset, shape, strides = view
            return shard, offset + index * strides[0], shape[1:], strides[1:]

        for index in range(source[2][0]):
            self.copy(row(source, index), row(target, index))

    def fill(self, shard: Shard, value: NDArray[Any]) -> None:
        if shard.size > 0:
            with self.layer.on(shard.card):
                shard.tensor = self.layer.full([shard.size], value, shard.dtype)

    def _combiner(self, reduction: str, dtype: str) -> Callable[[Tensor, Tensor], Tensor]:
        if dtype == "bool":
            either = reduction in ("any", "sum", "max")
            return functools.partial(self.layer, "bitwise_or" if either else "bitwise_and")
        if reduction in ("max", "min"):
            return functools.partial(self.layer, f"{reduction}imum")
        return operator.mul if reduction == "prod" else operator.add

    def combine(self, reduction: str, terms: Shard, result: Shard) -> None:
        layer, size = self.layer, result.size
        with layer.on(result.card):
            wide = layer.widen(terms.tensor)
            runs = [layer("slice", wide, (slice(i, i + size),)) for i in range(0, terms.size, size)]
            total = functools.reduce(self._combiner(reduction, result.dtype), runs)
            if reduction == "avg":
                total = total / layer.constant(len(runs), layer.dtype(total))
            result.tensor = layer.cast(total, result.dtype)

    def launch(self, fields: tuple[Any, ...]) -> None:
        call = Call(*fields)
        with self.layer.on(call.output.shard.card):
            launch(call)

    def evaluate(
        self,
        sizes: Sizes,
        kept: int,
        inputs: Sequence[tuple[Any, ...]],
        code: Sequence[tuple[Any, ...]],
        reduction: str,
        output: Shard,
    ) -> None:
        loop = Loop(self.layer, sizes, kept, [*map(Input._make, inputs)])
        with self.layer.on(output.card):
            loop.run([*map(Instruction._make, code)], reduction, output)

    def launch_fused(self, op: str, stages: Sequence[tuple[Any, ...]]) -> bool:
        calls = [Call(*fields) for fields in stages]
        with self.layer.on(calls[0].output.shard.card):
            self.layer.fused = FUSED[op](self.layer, calls) or ""
        return bool(self.layer.fused)

    def synchronize(self) -> None:
        for card in self.layer.cards:
            self.layer.synchronize(card)
