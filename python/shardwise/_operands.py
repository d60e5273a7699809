"""Operands that answer to positions and to names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex, TypeVar, overload

T = TypeVar("T")


class Operands(tuple[T, ...]):
    """A tuple in the op's order, with None for an absent operand. It also takes names."""

    __module__ = "shardwise"
    _names: tuple[str, ...]

    def __new__(cls, values: Iterable[T], names: tuple[str, ...]) -> Operands[T]:
        self = tuple.__new__(cls, values)
        vars(self)["_names"] = names
        return self

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError("Operands are immutable")

    __delattr__ = __setattr__

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    def items(self) -> list[tuple[str, T]]:
        """Each name with its operand."""
        return list(zip(self._names, self, strict=True))

    @overload
    def __getitem__(self, key: SupportsIndex | str, /) -> T: ...
    @overload
    def __getitem__(self, key: slice, /) -> tuple[T, ...]: ...
    def __getitem__(self, key: SupportsIndex | str | slice, /) -> T | tuple[T, ...]:
        if isinstance(key, str):
            if key not in self._names:
                raise KeyError(f"no operand is named {key!r}; use one of {', '.join(self._names)}")
            key = self._names.index(key)
        return tuple.__getitem__(self, key)

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Operands, (tuple(self), self._names)

    def __repr__(self) -> str:
        return f"Operands({', '.join(f'{name}={value!r}' for name, value in self.items())})"


@dataclass(frozen=True, eq=False)
class RunResult:
    """What running a plan gave."""

    __module__ = "shardwise"

    outputs: Operands[Any]
    """Global NumPy arrays, with any partial state reduced."""
    shards: Operands[Any]
    """Each output as a list of arrays, rank by rank."""
    received_bytes: list[int]
    """A figure for each rank, as the communicator counted it."""
    comm_bytes: int
    """The sum, over the steps, of the largest receipt."""


def quietly(function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    """Calls a user's function on hostile values, of whose overflows NumPy need not warn."""
    import numpy as np  # Not before it is needed: it would slow every command's start.

    with np.errstate(all="ignore"):
        return function(*arguments, **keywords)


def by_name(function: Callable[..., T], names: Sequence[str]) -> Callable[..., T]:
    """`function`, taking the parameters `names` by position."""
    return lambda *values, **rest: function(**dict(zip(names, values, strict=True)), **rest)
