"""Makes values, with the idioms that both frameworks' ops come down to."""

from __future__ import annotations

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import rewrites
from .constants import compact, progression
from .values import DETACH, INPUT, RESHARD, RESULT, Value, plan_alone

_END = 2**62


class Builder:
    """An op that does not take its operands raises ValueError."""

    def __init__(self) -> None:
        self.module = ""  # The path of the one that is running.
        self.inputs: list[Value] = []
        self.order: dict[Value, int] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._types: dict[object, list[Any]] = {}
        self._made: dict[object, Value] = {}

    def input(
        self, role: str, name: str, shape: Sequence[int], dtype: str, **options: Any
    ) -> Value:
        """`role` names a method of Graph, which gets the options."""
        grad = options.get("grad", False)
        value = Value(
            INPUT, (), {"role": role, **options}, tuple(shape), dtype, name, needs_grad=grad
        )
        self.inputs.append(value)
        return value

    def call(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        """The op, or something simpler that gives the same."""
        return rewrites.rewrite(self, op, inputs, attrs) or self.make(op, *inputs, **attrs)

    def make(self, op: str, *inputs: Any, draws: bool = False, **attrs: Any) -> Value:
        """Just that op. One that `draws` random numbers gets a seed of its own."""
        settings = (op, repr(attrs))
        if not draws and (known := self._made.get((settings, inputs, self.module))):
            return known
        key = (settings, *(x and (x.shape, x.dtype) for x in inputs))
        if key not in self._types:
            outputs = plan_alone(op, inputs, attrs).outputs
            self._types[key] = [x and (x.shape, x.dtype) for x in outputs]
        value = self._add(Value(op, inputs, attrs, *self._types[key][0]))
        value.known["results"] = self._types[key]
        if draws:
            attrs.setdefault("seed", zlib.crc32(value.name.encode()))
            value.is_constant = False
        else:
            self._made[settings, inputs, self.module] = value
        return value

    def _add(self, value: Value) -> Value:
        count = self._counts[self.module, value.op]
        self._counts[self.module, value.op] += 1
        value.module = self.module
        value.name = f"{self.module}:{value.op}" + (f"_{count}" if count else "")
        present = [x for x in value.inputs if x]
        value.is_constant = all(x.is_constant for x in present)
        value.needs_grad = value.is_float and any(x.needs_grad for x in present)
        self.order[value] = len(self.order)
        return value

    def results(self, first: Value) -> list[Any]:
        """All the results of the op that made `first`."""
        others = enumerate(first.known["results"][1:], 1)
        return [
            first,
            *(t and self._add(Value(RESULT, (first,), {"index": i}, *t)) for i, t in others),
        ]

    def detach(self, x: Value) -> Value:
        if not x.needs_grad:
            return x
        value = self._add(Value(DETACH, (x,), {}, x.shape, x.dtype))
        value.needs_grad = False
        return value

    def unrecorded(self, old: Value, new: Value) -> Value:
        """The values of `new`, with a gradient that goes to `old` as it is."""
        if not old.needs_grad:
            return self.detach(new)
        return self.call("add", self.detach(new), self.call("subtract", old, self.detach(old)))

    def root(self, x: Value) -> Value:
        """The square root, with the slope 0 at 0 that a norm has."""
        is_zero = self.arithmetic("equal", x, 0, x.dtype)
        root = self.call("sqrt", self.call("where", is_zero, self.cast(1, x.dtype), x))
        return self.call("where", is_zero, self.cast(0, x.dtype), root)

    def reshard(self, x: Value) -> Value:
        """A copy, for the model to give a layout."""
        value = self._add(Value(RESHARD, (x,), {}, x.shape, x.dtype))
        value.is_constant = False
        return value

    def full(self, shape: Sequence[int], number: Any, dtype: str) -> Value:
        if number != number and "float" in dtype:  # No attribute holds NaN.
            return self.make("subtract", *[self.full(shape, math.inf, dtype)] * 2)
        number = (
            bool(number) if dtype == "bool" else float(number) if "float" in dtype else int(number)
        )
        return self.make("full", shape=list(shape), fill_value=number, dtype=dtype)

    def constant(self, array: Any, dtype: str) -> Value:
        array = np.asarray(array)
        if (lacking := array != array).any():
            numbers = self.constant(np.where(lacking, 0, array), dtype)
            return self.make(
                "where", self.constant(lacking, "bool"), self.cast(math.nan, dtype), numbers
            )
        values = array.astype("float64" if "float" in dtype else "int64").ravel().tolist()
        if len(values) < 2:
            return self.full(array.shape, values[0] if values else 0, dtype)
        return self.make("assign_value", shape=list(array.shape), values=values, dtype=dtype)

    def cast(self, x: Any, dtype: str) -> Value:
        """Of a value or a number."""
        if not isinstance(x, Value):
            return self.full([], x, dtype)
        return x if x.dtype == dtype else self.call("cast", x, dtype=dtype)

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        if math.prod(shape) == x.size == 0:
            return self.full(shape, 0, x.dtype)
        return self.call("reshape", x, shape=list(shape))

    def broadcast(self, x: Value, shape: Sequence[int]) -> Value:
        return x if x.shape == tuple(shape) else self.call("broadcast_to", x, shape=list(shape))

    def swap(self, x: Value, one: int, other: int) -> Value:
        perm = list(range(x.rank))
        perm[one], perm[other] = perm[other], perm[one]
        return self.call("transpose", x, perm=perm)

    def arithmetic(self, op: str, x: Any, y: Any, dtype: str) -> Value:
        """Either operand may be a number, which is not rounded to a half type first."""
        if dtype == "bool":
            op = {"add": "logical_or", "multiply": "logical_and"}.get(op, op)
        tensor, number = (x, y) if isinstance(x, Value) else (y, x)
        if "float" in dtype and isinstance(tensor, Value) and not isinstance(number, Value):
            tensor, number, is_first = self.cast(tensor, dtype), float(number), tensor is x
            scaled = {
                "add": (1, number),
                "subtract": (1, -number) if is_first else (-1, number),
                "multiply": (number, 0),
            }
            if is_first and number and "16" in dtype:
                scaled["divide"] = (1 / number, 0)
            if op in scaled and math.isfinite(number):
                return self.call("scale", tensor, scale=scaled[op][0], bias=scaled[op][1])
        if op == "pow" and not isinstance(y, Value):
            return self.call("pow", self.cast(x, dtype), y=y)
        return self.call(op, self.cast(x, dtype), self.cast(y, dtype))

    def slice(
        self, x: Value, axis: int, start: Any = None, end: Any = None, step: int = 1
    ) -> Value:
        """With Python's bounds."""
        taken = range(x.shape[axis])[start:end:step]
        if taken == range(x.shape[axis]):
            return x
        stop = taken.stop if taken.stop >= 0 else -_END
        bounds = {"axes": [axis % x.rank], "starts": [taken.start], "ends": [stop]}
        return self.call("slice", x, **bounds, **({"strides": [step]} if step != 1 else {}))

    def select(self, x: Value, axis: int, index: int) -> Value:
        axis, index = axis % x.rank, index % x.shape[axis]
        piece = self.slice(x, axis, index, index + 1)
        return self.reshape(piece, x.shape[:axis] + x.shape[axis + 1 :])

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        kept = [piece for piece in pieces if piece.size] or pieces[:1]
        return kept[0] if len(kept) == 1 else self.call("concat", *kept, axis=axis)

    def split(self, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
        if len(sizes) == 1:
            return [x]
        return self.results(self.make("split", x, axis=axis, num_or_sections=list(sizes)))

    def with_slice(
        self, x: Value, piece: Value, axis: int, start: Any, end: Any, step: int
    ) -> Value:
        """`x` with `piece` in the place of that slice."""
        taken = range(x.shape[axis])[start:end:step]
        if step == 1:
            after = self.slice(x, axis, taken.start + len(taken))
            return self.concat([self.slice(x, axis, 0, taken.start), piece, after], axis)
        places = self.make("arange", start=taken.start, end=taken.stop, step=step)
        rows = self.call("scatter", self.swap(x, 0, axis), places, self.swap(piece, 0, axis))
        return self.swap(rows, 0, axis)

    def tile(self, x: Value, repeats: Sequence[int]) -> Value:
        x = self.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape)
        pairs = list(zip(x.shape, [1] * (x.rank - len(repeats)) + list(repeats), strict=True))
        if all(1 in pair for pair in pairs):
            return self.broadcast(x, [size * times for size, times in pairs])
        return self.call("tile", x, repeat_times=list(repeats))

    def repeat_each(self, x: Value, times: int, axis: int | None) -> Value:
        if axis is None:
            x, axis = self.reshape(x, [x.size]), 0
        *before, size = x.shape[: axis % x.rank + 1]
        after = x.shape[len(before) + 1 :]
        spread = self.reshape(x, [*before, size, 1, *after])
        spread = self.broadcast(spread, [*before, size, times, *after])
        return self.reshape(spread, [*before, size * times, *after])

    def index(self, x: Value, indices: Sequence[Value | None]) -> Value:
        """As NumPy indexes by integer arrays, with None for a whole dim."""
        dims = [d for d, index in enumerate(indices) if index]
        given = [index for index in indices if index]
        if any(index.dtype not in ("int32", "int64") for index in given):
            raise ValueError("an index is not of integers")
        if len(dims) != dims[-1] - dims[0] + 1:
            perm = dims + [d for d in range(x.rank) if d not in dims]
            return self.index(self.call("transpose", x, perm=perm), given)
        before, after = x.shape[: dims[0]], x.shape[dims[-1] + 1 :]
        sizes = [x.shape[d] for d in dims]
        shape = np.broadcast_shapes(*(index.shape for index in given))
        if kept := _in_place(given, sizes):
            spread = self.reshape(x, before + (1,) * (len(shape) - len(kept)) + kept + after)
            return self.broadcast(spread, before + shape + after)
        flat = given[0]
        if len(given) > 1:
            flat = self.full([], 0, "int64")
            for index, size in zip(given, sizes, strict=True):
                flat = self.arithmetic("multiply", flat, size, "int64")
                place = self.arithmetic("remainder", index, size, "int64")
                flat = self.arithmetic("add", flat, place, "int64")
        rows = self.reshape(x, (*before, math.prod(sizes), *after))
        picked = self.call("gather", rows, self.reshape(flat, [flat.size]), axis=dims[0])
        return self.reshape(picked, before + shape + after)

    def linear(self, x: Value, weight: Value, bias: Value | None, trans_y: bool) -> Value:
        product = self.call("matmul", x, weight, trans_y=trans_y)
        return self.call("add", product, bias) if bias else product

    def embedding(self, ids: Value, table: Value, padding: int | None) -> Value:
        known = compact(ids)
        if known is not None and known.size and known.max() >= table.shape[0]:
            raise RuntimeError(
                f"{self.module} looks up row {known.max()} of {table.shape[0]}; "
                "is the sequence longer than the model's positions?"
            )
        return self.call("embedding", ids, table, padding_idx=padding)

    def dropout(self, x: Value, p: float, training: bool, **attrs: Any) -> Value:
        if not p or not (training or attrs.get("mode") == "downscale_in_infer"):
            return x
        return self.make("dropout", x, p=p, training=training, draws=True, **attrs)


def _in_place(indices: Sequence[Value], sizes: Sequence[int]) -> tuple[int, ...] | None:
    """If the indices just count along their dims, in order: the shape that this gives those."""
    rank = max(index.rank for index in indices)
    shape, places = [1] * rank, []
    for index, size in zip(indices, sizes, strict=True):
        array = compact(index)
        if array is not None and size == 1 and not array.any():
            continue
        found = progression(array) if array is not None and array.size == size else None
        if not found or found[1:] != (0, 1):
            return None
        places.append(found[0] + rank - index.rank)
        shape[places[-1]] = size
    return tuple(shape) if all(a < b for a, b in itertools.pairwise(places)) else None
