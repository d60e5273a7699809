"""The little that kernels need from a framework. Its tensors do their own arithmetic."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._arrays import numpy_dtype

Tensor: TypeAlias = Any
Box: TypeAlias = tuple[slice, ...]

HALVES = ("float16", "bfloat16")
FLOATS = ("float64", "float32", *HALVES)
SMALL_INTEGERS = ("int8", "uint8", "int16")
NUMBERS = (*FLOATS, "int32", "int64", *SMALL_INTEGERS)
DTYPES = (*NUMBERS, "bool")

# Both frameworks have these under the one name.
COMMON_FUNCTIONS: tuple[str, ...] = (
    "exp",
    "log",
    "log1p",
    "sqrt",
    "rsqrt",
    "tanh",
    "sin",
    "cos",
    "abs",
    "floor",
)
COMMON_FUNCTIONS += ("maximum", "minimum", "remainder", "floor_divide")
COMMON_FUNCTIONS += ("bitwise_xor", "bitwise_right_shift")
COMPARISONS = ("equal", "not_equal", "less_than", "less_equal")
_OPERATORS = ("add", "subtract", "multiply")
_FLOAT_OPERATORS = (*_OPERATORS, "divide", "scale")
# These only pick elements, so a card that lacks one for a dtype can run it in a wider one.
_PICKS = ("slice", "index_select")
_MOST_NUMBERS = 1024


def accumulator(dtype: str) -> str:
    return "float32" if dtype in HALVES else "int32" if dtype in SMALL_INTEGERS else dtype


def _assign(x: Tensor, box: Box, value: Tensor) -> Tensor:
    x[box] = value
    return x


class Layer(ABC):
    """One framework on some cards of one kind.

    `layer("exp", x)` calls a primitive, by the name of Paddle's kernel for it. No tensor here
    is empty or has no dims, since not every version of every kernel takes those.
    """

    functions: Mapping[str, Callable[..., Tensor]]
    native_dtypes: Mapping[str, Any]
    # The dtypes of each primitive, for a framework that runs the rest on the CPU unannounced.
    listing: Mapping[str, set[str]] | None = None
    # The float32 GEMM that its settings select, and whether it may quantise any dtype.
    gemm = "ieee"
    quantises = False
    passes_nan = False  # Whether its max and min are known to.
    # Which of our activations the gelu of its fused product is. See arithmetic.py.
    fused_gelu = "gelu"

    def __init__(self, framework: str, kind: str, cards: list[int]) -> None:
        self.name = f"{framework}:{kind}"
        self.kind = kind
        self.functions = {
            "bitwise_and": operator.and_,
            "bitwise_or": operator.or_,
            "slice": operator.getitem,
            "set_value_with_tensor": _assign,
            **self.functions,
        }
        self.cards = cards
        self.card = cards[0]  # The one that `on` last chose.
        # For the executor, which clears them: see Trace in exec/device.h.
        self.fused = ""
        self.fallback = ""
        self._numbers: dict[tuple[int, str, str, int], Tensor] = {}
        self._dtype_names = {native: name for name, native in self.native_dtypes.items()}

    @abstractmethod
    def guard(self, card: int) -> AbstractContextManager[object]:
        """Makes `card` the current one for a while."""

    @abstractmethod
    def upload(self, array: NDArray[Any], dtype: str) -> Tensor:
        """A copy on the current card."""

    @abstractmethod
    def download(self, tensor: Tensor) -> NDArray[Any]: ...

    @abstractmethod
    def empty(self, size: int, dtype: str) -> Tensor: ...

    @abstractmethod
    def fetch(self, tensor: Tensor) -> Tensor:
        """From another card to the current one."""

    @abstractmethod
    def synchronize(self, card: int) -> None: ...

    @abstractmethod
    def gradients(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor]:
        """Those of `inputs` by autograd, given that of the function's result."""

    @abstractmethod
    def linear_kernel(self, dtype: str, activation: str, n: int, grad: bool) -> str | None:
        """The name of the fused kernel that `linear` or its gradient would run, if any."""

    @abstractmethod
    def linear(
        self, x: Tensor, y: Tensor, bias: Tensor, trans_x: bool, trans_y: bool, activation: str
    ) -> Tensor:
        """activation(x @ y + bias), for matrices."""

    @abstractmethod
    def norm_kernel(self, dtype: str, grad: bool) -> str | None:
        """The name of the fused kernel that `rms_norm` or its gradient would run, if any."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, grad: bool) -> Tensor:
        """Of a matrix's rows. With `grad`, by a kernel that has a gradient."""

    def on(self, card: int) -> AbstractContextManager[object]:
        self.card = card
        return self.guard(card)

    def card_name(self, card: int) -> str:
        return "cpu" if self.kind == "cpu" else f"{self.kind}:{card}"

    def dtype(self, tensor: Tensor) -> str:
        return self._dtype_names[tensor.dtype]

    def has(self, primitive: str, dtype: str) -> bool:
        return self.listing is None or dtype in self.listing.get(primitive, ())

    def expect(self, primitive: str, tensor: Tensor) -> None:
        """Owns up to a fallback, if the card lacks what is about to run."""
        if self.listing is not None and not self.has(primitive, self.dtype(tensor)):
            self.fallback = f"{primitive} in {self.dtype(tensor)}"

    def __call__(self, primitive: str, x: Tensor, *arguments: object) -> Tensor:
        if primitive in _PICKS and not self.has(primitive, dtype := self.dtype(x)):
            wide = "int32" if dtype == "bool" else accumulator(dtype)
            if wide != dtype:
                return self.cast(self(primitive, self.cast(x, wide), *arguments), dtype)
        self.expect(primitive, x)
        return self.functions[primitive](x, *arguments)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        native = self.native_dtypes[dtype]
        return x if x.dtype == native else self("cast", x, native)

    def widen(self, x: Tensor) -> Tensor:
        """In the dtype in which it is computed."""
        dtype = accumulator(self.dtype(x))
        x = self.cast(x, dtype)
        # Operators cannot be watched one by one.
        if self.listing is not None and dtype != "bool":
            for primitive in _FLOAT_OPERATORS if dtype in FLOATS else _OPERATORS:
                self.expect(primitive, x)
        return x

    def constant(self, values: object, dtype: str) -> Tensor:
        return self.upload(np.array(values, numpy_dtype(dtype), ndmin=1), dtype)

    def number(self, value: float, dtype: str, dims: int) -> Tensor:
        """A constant with so many dims of size 1. Later calls share it, so never write to it."""
        key = (self.card, repr(value), dtype, dims)
        if key not in self._numbers:
            if len(self._numbers) == _MOST_NUMBERS:
                self._numbers.clear()
            self._numbers[key] = self.constant(value, dtype).reshape([1] * dims)
        return self._numbers[key]

    def full(self, shape: Sequence[int], value: object, dtype: str) -> Tensor:
        one = self.constant(value, dtype).reshape([1] * len(shape))
        return self.expand(one, shape)

    def expand(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        return x if tuple(x.shape) == tuple(shape) else self("expand", x, list(shape))

    def select(self, x: Tensor, rows: object) -> Tensor:
        return self("index_select", x, self.constant(rows, "int64"))

    def where(self, condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
        """With broadcasting, between tensors with as many dims. `x` or `y` may be a number."""
        dims = len(condition.shape)
        if isinstance(x, int | float):
            x = self.number(x, self.dtype(y), dims)
        elif isinstance(y, int | float):
            y = self.number(y, self.dtype(x), dims)
        return self._where(condition, x, y)

    def _where(self, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
        shape = [max(sizes) for sizes in zip(condition.shape, x.shape, y.shape, strict=True)]
        x, y, condition = (self.expand(operand, shape) for operand in (x, y, condition))
        return self("where", x, y, condition)

    def reduce(self, reduction: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The sum, max, min or prod, with the reduced dims kept."""
        if not axes:
            return x
        dtype = self.dtype(x)
        if reduction == "min" and dtype not in FLOATS:
            # The XPU has no such min. Unlike -x, this turns the order round without overflow.
            turn = self.constant(-1, dtype).reshape([1] * len(x.shape))
            return turn - self.reduce("max", turn - x, axes)
        result = self.cast(self(reduction, x, list(axes)), dtype)
        if reduction in ("max", "min") and dtype in FLOATS and not self.passes_nan:
            # Some kernels pass over NaN.
            result = result + self("sum", self.where(self("not_equal", x, x), x, 0), list(axes))
        return result
