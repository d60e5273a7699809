"""Watches the copies of permuted tensors that state dicts hold, with no collective."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterable

from .._frameworks.layer import Tensor
from .framework import Framework


def _refuse_save(name: str, *_: object) -> None:
    raise RuntimeError(
        f"{name} is held permuted, and its copy in this state dict is from before the last step; "
        "call state_dict again"
    )


class _Copy:
    def __init__(self, own: Framework, name: str, x: Tensor) -> None:
        self.own, self.name, self.given = own, name, weakref.ref(x)
        # They count the writes to it, even once its state dict is gone.
        self.aliases = x.detach(), own.local(x)
        self.seen = self.versions()

    def versions(self) -> list[int]:
        return [self.own.version(x) for x in self.aliases]


class Copies:
    def __init__(self, own: Framework) -> None:
        self.own, self._all = own, list[_Copy]()

    def add(self, name: str, x: Tensor) -> None:
        self._all.append(_Copy(self.own, name, x))

    def outdate(self, names: Collection[str], savers: Iterable[str]) -> None:
        """A state dict's other tensors follow the model, so a checkpoint would mix two steps.

        `savers` are the methods of a tensor that saving it calls, and they now raise.
        """
        for one in self._all:
            if one.name in names and (x := one.given()) is not None:
                vars(x).update(dict.fromkeys(savers, functools.partial(_refuse_save, one.name)))

    def accept(self, name: str, x: Tensor = None) -> None:
        """The model has taken what was written to `x`, or has new values in place of any copy's."""
        for one in self._all:
            if one.name == name and (x is None or x is one.given()):
                one.seen = one.versions()

    def check(self, name: str | None = None) -> None:
        for one in self._all:
            if name in (None, one.name) and one.seen != one.versions():
                raise RuntimeError(
                    f"{one.name} is held permuted, and what was written to its copy in a state "
                    "dict has not reached the model; load that state dict into the model"
                )
        self._all = [
            one for one in self._all if one.given() is not None or name not in (None, one.name)
        ]
