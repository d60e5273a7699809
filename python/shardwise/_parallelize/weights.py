"""A model's parameters and buffers, as they lie while it trains."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _core
from .._core import Plan, TensorSpec
from .._frameworks.layer import Tensor
from .copies import Copies
from .files import Source
from .routine import Lowering
from .shards import Holder, replicated, take


@dataclass(eq=False)
class Kept:
    """One tensor, which tied modules share."""

    role: str
    holder: Holder
    wants_grad: bool
    names: list[str] = field(default_factory=list)
    homes: list[tuple[Any, str]] = field(default_factory=list)  # Modules, and their names for it.

    @property
    def is_distributed(self) -> bool:
        return self.role == "weight" or self.holder.spec != replicated(self.holder.spec)

    def get(self) -> Tensor:
        return getattr(*self.homes[0])

    def put(self, x: Tensor) -> None:
        for module, name in self.homes:
            (module._parameters if self.role == "weight" else module._buffers)[name] = x


class Weights:
    """Nothing changes in the model before `distribute`."""

    def __init__(self, lowering: Lowering, model: Any, plan: Plan) -> None:
        self.own = own = lowering.own
        roles, found = _core.roles(plan), dict[int, Kept]()
        holders: dict[TensorSpec, Holder] = {}
        for path, module in own.modules(model):
            for role, tensors in (("weight", module._parameters), ("buffer", module._buffers)):
                for key, x in tensors.items():
                    if x is None:
                        continue
                    name = f"{path}.{key}" if path else key
                    if id(x) not in found:
                        whole = TensorSpec(list(x.shape), plan.mesh, dtype=own.layer.dtype(x))
                        found[id(x)] = Kept(
                            role,
                            holders.setdefault(whole, Holder(lowering, whole)),
                            own.wants_grad(x),
                        )
                    kept = found[id(x)]
                    kept.names.append(name)
                    kept.homes.append((module, key))
                    if name in roles:
                        spec = plan.given[name]
                        kept.holder = holders.setdefault(spec, Holder(lowering, spec))
        self.all = list(found.values())
        self.by_name = {name: kept for kept in self.all for name in kept.names}
        self.permuted = [kept for kept in self.all if kept.holder.is_permuted]
        # The copies that a state dict holds, each with the values that it was given.
        self._lent: list[tuple[Kept, Tensor, Tensor]] = []
        self.copies = Copies(own)

    def distribute(self, source: Source | None) -> None:
        """One tensor at a time, from the source or else from the first rank's model."""
        own = self.own
        stored = [kept for kept in self.all if source and source.has(kept)]
        read = source.read(stored) if source else iter(())
        for kept in self.all:
            x, holder = kept.get(), kept.holder
            if kept in stored:
                flat = holder.shard_of(next(read))
            elif own.layout_of(x) is not None:
                flat = holder.shard_of(x)
            else:
                given = x if own.has_values(x) else own.zeros(holder.spec.shape, holder.spec.dtype)
                flat = take(own, own.broadcast(given), holder.region).clone()
            made = holder.wrap(flat) if kept.is_distributed else flat.reshape(list(holder.shape))
            kept.put(own.parameter(made, x) if kept.role == "weight" else made)

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """The model has its true shapes for a while, and no values."""
        with contextlib.ExitStack() as undo:
            for kept in self.all:
                if kept.is_distributed:
                    undo.callback(kept.put, kept.get())
                    kept.put(self.own.stand_in(kept.holder.spec, kept.role, kept.wants_grad))
            yield

    def lend(self, kept: Kept) -> Tensor:
        """For a state dict: the true tensor in the place of a permuted one. Every rank calls it."""
        earlier = [entry for entry in self._lent if entry[0] is kept]
        if not self.settle(kept):  # An earlier state dict may yet be loaded into.
            self._lent += earlier[-len(kept.homes) :]
        self.copies.check(kept.names[0])
        with self.own.as_usual():
            copy = kept.holder.to_saved(kept.get())
            self.copies.add(kept.names[0], copy)
        self._lent.append((kept, copy, self.own.local(copy).clone()))
        return copy

    def outdate(self, written: Iterable[Tensor], savers: Iterable[str]) -> None:
        """As an optimizer steps."""
        ids = {*map(id, written)}
        self.copies.outdate({k.names[0] for k in self.permuted if id(k.get()) in ids}, savers)

    def as_held(self, kept: Kept, x: Tensor) -> Tensor:
        """From a state dict's tensor, however that lies."""
        holder = kept.holder
        if tuple(x.shape) != holder.spec.shape:
            raise ValueError(
                f"{kept.names[0]} has the shape {list(holder.spec.shape)}, not {list(x.shape)}"
            )
        self._lent = [entry for entry in self._lent if entry[0] is not kept]
        self.copies.accept(kept.names[0])
        if not kept.is_distributed:
            return self.own.whole(x)
        return (
            x
            if self.own.layout_of(x) == holder.spec == holder.held
            else holder.wrap(holder.shard_of(x))
        )

    def settle(self, only: Kept | None = None) -> bool:
        """A checkpoint is loaded into a state dict in place, so a copy there that has changed is
        written back. Every rank calls it, and learns whether there was any."""
        own, lent = self.own, [entry for entry in self._lent if only in (None, entry[0])]
        self._lent = [entry for entry in self._lent if only not in (None, entry[0])]
        if not lent:
            return False
        flags = [
            bool(((now := own.local(copy)) != given)[now == now].any()) for _, copy, given in lent
        ]
        mesh = lent[0][0].holder.spec.mesh
        everyone = own.group(mesh, range(len(mesh.shape)))
        changed = own.wait(
            own.all_reduce(own.layer.constant(flags, "int32"), "max", everyone)
        ).tolist()
        for (kept, copy, _), flag in zip(lent, changed, strict=True):
            self.copies.accept(kept.names[0], copy)
            if flag:
                kept.holder.write(kept.get(), kept.holder.shard_of(copy))
        return any(changed)
