"""Between whole tensors, a plan's shards, and the framework's distributed tensors."""

from __future__ import annotations

import functools

from .._core import TensorSpec, reshard
from .._frameworks.call import Region
from .._frameworks.layer import Tensor
from .framework import Framework
from .routine import Lowering, Routine, advance


def replicated(spec: TensorSpec) -> TensorSpec:
    return TensorSpec(spec.shape, spec.mesh, dtype=spec.dtype)


def region_of(spec: TensorSpec, rank: int) -> Region:
    ranges = spec.local_ranges(rank)
    return [[(part.start, part.stop) for part in dim] for dim in ranges]


def take(own: Framework, whole: Tensor, region: Region) -> Tensor:
    """That part, flat. It may share memory."""
    if not all(region):
        return own.zeros([0], own.layer.dtype(whole))
    for dim, ranges in enumerate(region):
        if sum(end - start for start, end in ranges) < whole.shape[dim]:
            parts = [whole[(*[slice(None)] * dim, slice(*pair))] for pair in ranges]
            whole = parts[0] if len(parts) == 1 else own.concat(parts, dim)
    return whole.reshape([-1]).contiguous()


def plain(own: Framework, spec: TensorSpec) -> TensorSpec:
    """The nearest layout that the framework's tensors and checkpoints have."""
    mapping = [sorted(axes) for axes in spec.dims_mapping]
    further = [[axis] for axes in mapping for axis in axes[1:]]
    spread = [axes[:1] or (further.pop(0) if further else []) for axes in mapping]
    for dims in (mapping, spread):
        if own.has_layout(near := TensorSpec(spec.shape, spec.mesh, dims, spec.dtype)):
            return near
    return replicated(spec)


@functools.cache
def _local_shapes(spec: TensorSpec) -> list[tuple[int, ...]]:
    return [spec.local_shape(rank) for rank in range(spec.mesh.size)]


class Holder:
    """Keeps the shards of `spec` as a distributed tensor of the layout `held`.

    Where the framework lacks `spec`, that tensor is the true one permuted, or if the shards' shapes
    rule that out, a stack of them, padded with zeros.
    A checkpoint then gets a copy in the layout `saved`.
    """

    def __init__(self, lowering: Lowering, spec: TensorSpec) -> None:
        self.lowering, self.own, self.spec = lowering, lowering.own, spec
        self.saved = self.held = plain(self.own, spec)
        self.region = region_of(spec, self.own.rank)
        self.shape = self.room = spec.local_shape(self.own.rank)
        if _local_shapes(self.saved) != _local_shapes(spec):
            self.room = tuple(map(max, zip(*_local_shapes(spec), strict=True)))
            axes = sorted(axis for axes in spec.dims_mapping for axis in axes)
            shape = [*(spec.mesh.shape[axis] for axis in axes), *self.room]
            self.held = TensorSpec(shape, spec.mesh, [*axes, *[None] * len(self.room)], spec.dtype)
        self._held_shape = list(self.held.local_shape(self.own.rank))
        self.is_permuted = self.saved != spec
        self._box = tuple(map(slice, self.shape))
        self._routines: dict[tuple[TensorSpec, TensorSpec], Routine] = {}

    def wrap(self, flat: Tensor) -> Tensor:
        local = flat.reshape(list(self.shape))
        if self.room != self.shape:
            part, local = local, self.own.zeros(self.room, self.own.layer.dtype(flat))
            if 0 not in self.shape:
                local[self._box] = part
        return self.own.distributed(local.reshape(self._held_shape), self.held)

    def unwrap(self, x: Tensor) -> Tensor:
        local = self.own.local(x)
        return (
            local.reshape(list(self.room))[self._box] if self.room != self.shape else local
        ).reshape([-1])

    def write(self, x: Tensor, flat: Tensor) -> None:
        self.own.assign(self.own.local(x), self.own.local(self.wrap(flat)))

    def _moved(self, flat: Tensor, *ends: TensorSpec) -> Tensor:
        """Every rank calls it. `flat` may have any dtype, as an optimizer's state does."""
        dtype = self.own.layer.dtype(flat)
        source, target = (
            TensorSpec.from_placements(x.shape, x.mesh, x.placements, dtype) for x in ends
        )
        if (source, target) not in self._routines:
            self._routines[source, target] = Routine(self.lowering, reshard(source, target), [True])
        routine = self._routines[source, target]
        values = {routine.inputs[0][0][0]: flat}
        return [*advance(routine.passes[0], self.lowering.constants.tensors, values)][-1][2]

    def to_saved(self, x: Tensor) -> Tensor:
        local = self._moved(self.unwrap(x), self.spec, self.saved)
        shape = list(self.saved.local_shape(self.own.rank))
        return self.own.distributed(local.reshape(shape), self.saved)

    def shard_of(self, x: Tensor) -> Tensor:
        """From the true tensor: whole, or distributed in any way."""
        given = self.own.layout_of(x)
        if given is None or given.mesh != self.spec.mesh:
            return take(self.own, self.own.whole(x), self.region).clone()
        return self._moved(self.own.local(x).reshape([-1]), given, self.spec)
