"""Turns what a layer would do with some tensors into a straight run of the framework's calls.

A kernel is lowered once, on symbols. Each step of training then pays for those calls alone.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._frameworks.layer import COMPARISONS, FLOATS, HALVES, Layer, Tensor

_IN_PLACE: dict[object, Callable[..., Tensor]] = {
    operator.add: operator.iadd,
    operator.sub: operator.isub,
    operator.mul: operator.imul,
    operator.truediv: operator.itruediv,
    "exp": operator.methodcaller("exp_"),
}
_VIEWS = ("reshape", "transpose", "expand", "slice")


def _reshape(x: Tensor, shape: list[int]) -> Tensor:
    return x.reshape(shape)


def _copy(x: Tensor) -> Tensor:
    return x.clone() if x.is_contiguous() else x.contiguous()


class NeedsValues(Exception):
    """What it does depends on its tensors' values, so it cannot be traced."""


class Symbol:
    """A tensor to be. `name` is its primitive, or its operator."""

    def __init__(
        self,
        trace: Trace,
        shape: Sequence[int],
        dtype: Any,
        name: object = "",
        function: Any = None,
        arguments: Sequence[Any] = (),
    ) -> None:
        self.trace, self.shape, self.dtype = trace, tuple(shape), dtype
        self.name, self.function, self.arguments = name, function, list(arguments)
        self.size = math.prod(self.shape)
        # Whether it is known to be contiguous. A framework's result may lie as its operands do.
        self.is_dense: bool = name in ("matmul", "index_select", "copy") or (
            name not in _VIEWS[1:] and all(x.is_dense for x in self.reads())
        )
        trace.symbols.append(self)

    def reads(self) -> list[Symbol]:
        return [x for x in self.arguments if isinstance(x, Symbol)]

    def unshaped(self) -> Symbol:
        return self.reads()[0] if self.name == "reshape" else self

    def root(self) -> Symbol:
        """The one whose memory it may share."""
        return self.reads()[0].root() if self.name in _VIEWS else self

    def reshape(self, shape: Sequence[int]) -> Symbol:
        rest = -math.prod(shape)
        shape = [self.size // max(rest, 1) if size == -1 else size for size in shape]
        source = self.unshaped()
        if source.shape == tuple(shape):
            return source
        if source.name == "constant":
            return self.trace.constant(source.function.reshape(shape), source.dtype)
        return Symbol(self.trace, shape, self.dtype, "reshape", _reshape, [source, shape])

    def clone(self) -> Symbol:
        source = self.unshaped()
        return Symbol(self.trace, source.shape, self.dtype, "copy", _copy, [source]).reshape(
            self.shape
        )

    def contiguous(self) -> Symbol:
        source = self.unshaped()
        if self.is_dense:
            return self
        if source.name in _VIEWS:
            return self.clone()
        made = Symbol(
            self.trace, source.shape, self.dtype, "", operator.methodcaller("contiguous"), [source]
        )
        made.is_dense = True
        return made.reshape(self.shape)

    def _apply(self, function: Any, other: Symbol) -> Symbol:
        shape = np.broadcast_shapes(self.shape, other.shape)
        return Symbol(self.trace, shape, self.dtype, function, function, [self, other])

    __add__ = functools.partialmethod(_apply, operator.add)
    __sub__ = functools.partialmethod(_apply, operator.sub)
    __mul__ = functools.partialmethod(_apply, operator.mul)
    __truediv__ = functools.partialmethod(_apply, operator.truediv)


class Traced(NamedTuple):
    """`run(constants, *inputs)` gives a tuple. All its tensors are flat."""

    run: Callable[..., Sequence[Tensor]]
    aliases: Sequence[int | None]  # For each result, the input whose memory it may share.


class Constants:
    """The tensors that traced calls need. The first place is for the number of the draw."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.tensors: list[Tensor] = [None]
        self._places: dict[object, int] = {}

    def place_of(self, array: NDArray[Any]) -> int:
        key = (array.dtype.name, array.shape, array.tobytes())
        if key not in self._places:
            self._places[key] = len(self.tensors)
            self.tensors.append(self.layer.upload(array, array.dtype.name))
        return self._places[key]


class Trace:
    """Its `layer` takes and gives symbols."""

    def __init__(self, constants: Constants) -> None:
        self.constants, real = constants, constants.layer
        self.symbols: list[Symbol] = []
        self.inputs: list[Symbol] = []
        self.needs_values = False
        self.layer = layer = copy.copy(real)
        types = real.native_dtypes
        vars(layer).update(
            functions={n: functools.partial(self._call, n, f) for n, f in real.functions.items()},
            _numbers={},
            guard=lambda card: contextlib.nullcontext(),
            upload=lambda array, dtype: self.constant(array, types[dtype]),
            download=self._download,
            empty=lambda size, dtype: Symbol(
                self, [size], types[dtype], "", real.empty, [size, dtype]
            ),
        )

    def input(self, dtype: str, size: int) -> Symbol:
        self.inputs.append(Symbol(self, [size], self.layer.native_dtypes[dtype], "input"))
        return self.inputs[-1]

    def constant(self, array: NDArray[Any], dtype: Any) -> Symbol:
        return Symbol(self, array.shape, dtype, "constant", array.copy())

    def opaque(
        self, function: Any, arguments: Sequence[Any], results: Sequence[tuple[str, int]]
    ) -> list[Symbol]:
        """It gives new, flat tensors of those dtypes and sizes."""
        every = Symbol(self, [], None, "copy", function, arguments)
        return [
            Symbol(self, [size], self.layer.native_dtypes[dtype], "", operator.getitem, [every, i])
            for i, (dtype, size) in enumerate(results)
        ]

    def _download(self, _: Symbol) -> None:
        self.needs_values = True
        raise NeedsValues

    def _narrowed(self, x: Symbol, dtype: Any) -> Symbol | None:
        """A half type's own arithmetic also works in float32 and rounds once."""
        if x.name not in _IN_PLACE or x.name == "exp" or self.layer.dtype(x) != "float32":
            return None
        halves = [one.reads()[0] for one in x.reads() if one.name == "cast"]
        if [one.dtype for one in halves] != [dtype] * 2 or self.layer.dtype(
            halves[0]
        ) not in HALVES:
            return None
        return (
            halves[0]._apply(x.name, halves[1])
            if self.layer.has("add", self.layer.dtype(halves[0]))
            else None
        )

    def _call(self, name: str, function: Any, x: Symbol, *rest: Any) -> Symbol:
        shape, dtype = list(x.shape), x.dtype
        if name == "cast":
            dtype = rest[0]
            if narrowed := self._narrowed(x, dtype):
                return narrowed
        elif name == "expand":
            shape = rest[0]
        elif name == "transpose":
            shape = [shape[dim] for dim in rest[0]]
        elif name == "slice":
            shape[: len(rest[0])] = [side.stop - side.start for side in rest[0]]
        elif name == "index_select":
            shape[0] = rest[0].size
        elif name == "matmul":
            shape[-1] = rest[0].shape[-1]
        elif name in ("sum", "prod", "max", "min"):
            shape = [1 if dim in rest[0] else size for dim, size in enumerate(shape)]
            if name in ("sum", "prod") and self.layer.dtype(x) not in FLOATS:
                dtype = self.layer.native_dtypes["int64"]
        elif name != "set_value_with_tensor":
            others = [one.shape for one in rest if isinstance(one, Symbol)]
            shape = list(np.broadcast_shapes(x.shape, *others))
            dtype = self.layer.native_dtypes["bool"] if name in COMPARISONS else dtype
        made = Symbol(self, shape, dtype, name, function, [x, *rest])
        made.is_dense |= name == "set_value_with_tensor"
        return made

    def _reuse(self, symbol: Symbol, uses: Counter[Symbol]) -> None:
        """Has it write to an operand that nothing else needs."""
        commutes = symbol.name in (operator.add, operator.mul)
        for operands in [symbol.reads(), symbol.reads()[::-1]][: 1 + commutes]:
            own = operands[0].unshaped()
            if (
                operands[0].shape == symbol.shape
                and uses[operands[0]] == uses[own] == 1
                and own.name not in (*_VIEWS, "input", "constant")
            ):
                symbol.function, symbol.arguments = _IN_PLACE[symbol.name], list(operands)
                return

    def finish(self, results: Sequence[Symbol]) -> Traced:
        results, roots = list(results), set()
        for i, result in enumerate(results):
            if result.root().name == "constant" or result.root() in roots:
                results[i] = result.clone()
            roots.add(results[i].root())
        uses, live = Counter(results), []
        for symbol in reversed(self.symbols):
            if uses[symbol]:
                uses.update(symbol.reads())
                live.append(symbol)
        names = {x: f"v{i}" for i, x in enumerate(self.symbols)}
        scope: dict[str, Any] = {}

        def text(x: object) -> str:
            if not isinstance(x, Symbol):
                scope[f"g{len(scope)}"] = x
                return f"g{len(scope) - 1}"
            return f"c[{self.constants.place_of(x.function)}]" if x.name == "constant" else names[x]

        lines, left = [f"def run(c, {', '.join(map(text, self.inputs))}):"], uses.copy()
        for symbol in reversed(live):
            if symbol.name in ("input", "constant"):
                continue
            if symbol.name in _IN_PLACE:
                self._reuse(symbol, uses)
            arguments = ", ".join(map(text, symbol.arguments))
            lines.append(f"{text(symbol)} = {text(symbol.function)}({arguments})")
            left.subtract(symbol.reads())
            lines += [
                f"del {text(x)}" for x in {*symbol.reads()} if not left[x] and x.name != "constant"
            ]
        lines.append(f"return ({''.join(text(x) + ', ' for x in results)})")
        exec("\n  ".join(lines), scope)  # It holds only names that are made up here.
        places = {x: i for i, x in enumerate(self.inputs)}
        return Traced(scope["run"], [places.get(x.root()) for x in results])
