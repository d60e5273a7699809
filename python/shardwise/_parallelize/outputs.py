"""Gives a plan's flat outputs the form that the model's have."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Outputs(dict[str, Any]):
    """A model's outputs by name, also as attributes, and by position as transformers has them."""

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            return super().__getitem__(key)
        fields: dict[str, list[Any]] = {}  # A tuple's tensors are named x.0, x.1 and so on.
        for name, x in self.items():
            stem, _, index = name.rpartition(".")
            fields.setdefault(stem if stem and index.isdecimal() else name, []).append(x)
        if isinstance(key, int) and not -len(fields) <= key < len(fields):
            raise IndexError(f"the plan has no output {key}, only {', '.join(fields)}")
        return tuple(x[0] if len(x) == 1 else tuple(x) for x in fields.values())[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the plan has no output {name!r}, only {', '.join(self)}")
        return self[name]


def mapped(x: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(x, dict):
        return {key: mapped(item, change) for key, item in x.items()}
    if type(x) not in (list, tuple) and not hasattr(x, "_fields"):
        return change(x)
    items = [mapped(item, change) for item in x]
    return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)


def form_of(outputs: Any) -> Any:
    """Its tuples with ... for each tensor, or None if the graph's outputs would not fill them."""
    if not isinstance(outputs, tuple | list) or "loss" in getattr(outputs, "_fields", ()):
        return None
    leaves: list[Any] = []
    mapped(outputs, leaves.append)
    if not all(hasattr(x, "shape") or isinstance(x, int | float | str | None) for x in leaves):
        return None
    return mapped(outputs, lambda x: ... if hasattr(x, "shape") else x)
