"""One call of the model: its forward pass, and then its gradients one by one."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _core
from .._core import Plan, TensorSpec
from .._frameworks.layer import Tensor
from .device import indices
from .routine import End, Lowering, Routine, Task, Values, advance, silenced
from .shards import plain, replicated, take
from .weights import Weights

GRAD, NEW = ".grad", ".new"
# A compiler's graph can hold only a number.
MODES: weakref.WeakValueDictionary[int, Mode] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Mode:
    """A plan, lowered for this rank."""

    def __init__(self, lowering: Lowering, weights: Weights, plan: Plan) -> None:
        self.own, self.weights, self.given = lowering.own, weights, dict(plan.given.items())
        self.constants = lowering.constants.tensors
        self.names = list(_core.roles(plan))  # Of all that the plan takes, but for gradients.
        self.inputs = {n: self.given[n] for n in self.names if n not in weights.by_name}
        self.number = next(_numbers)
        MODES[self.number] = self
        self.types = {
            name: (
                spec.shape,
                self.own.layer.native_dtypes[spec.dtype],
                f"{spec.dtype}{list(spec.shape)}",
            )
            for name, spec in self.inputs.items()
        }
        self.dtypes = {n: self.own.layer.native_dtypes[self.given[n].dtype] for n in self.names}
        targets = {name: self._target(name, spec, plan) for name, spec in plan.outputs.items()}
        self.outputs = {name: spec for name, spec in targets.items() if not name.endswith(GRAD)}
        # What the model writes to, by its place among the names.
        self.updates = {n + NEW: i for i, n in enumerate(self.names) if n + NEW in self.outputs}
        self.returned = [name for name in self.outputs if name not in self.updates]
        self.is_positional = all(
            name[:3] == "out" and name[3:].isdecimal() for name in self.returned
        )
        self.form: Any = None  # The tuples that the model returns, with ... for each tensor.
        self.seeded = [name for name in self.outputs if name + GRAD in self.given]
        plan = _core.with_outputs_in(plan, list(targets.values()))
        self._results = list(targets)
        self.routines = {False: Routine(lowering, plan, [name in self.outputs for name in targets])}
        self.routines[True] = (
            Routine(lowering, plan, [True] * len(targets)) if self.seeded else self.routines[False]
        )
        whole = self.routines[True]
        self.starts = dict(zip(plan.given.names, whole.inputs, strict=True))
        self.ends = dict(zip(targets, whole.outputs, strict=True))
        made = dict.fromkeys(
            self._results[task.emits[0]] for tasks in whole.passes for task in tasks if task.emits
        )
        # What has a gradient, in the order in which those come.
        self.trained = [name.removesuffix(GRAD) for name in made if name not in self.outputs]
        self.frozen = {
            name for name, (_, wants_grad) in _core.roles(plan).items() if not wants_grad
        }
        self.draws, self.has_turns = whole.draws, plan.microbatches > 1
        # Gradients are in proportion to a loss's, but float16 needs its scale from the start.
        self.is_ahead = (
            self.has_turns
            and [self.outputs[name].shape for name in self.seeded] == [()]
            and all(step.target.dtype != "float16" for step in plan.steps)
        )

    def _target(self, name: str, spec: TensorSpec, plan: Plan) -> TensorSpec:
        if name.endswith((GRAD, NEW)) and (stem := name.rpartition(".")[0]) in self.names:
            kept = self.weights.by_name.get(stem)
            return kept.holder.spec if kept else replicated(spec)
        near = plain(self.own, spec)
        may_split = self.own.splits_outputs and plan.microbatches == 1
        return near if may_split and self.given.get(name + GRAD, near) == near else replicated(spec)

    def update(self, name: str, x: Tensor) -> Tensor:
        """In the form of what it is written to."""
        kept = self.weights.by_name.get(name.removesuffix(NEW))
        return kept.holder.wrap(x) if kept and kept.is_distributed else x

    def result(self, index: int) -> str:
        return self._results[index]


class Step:
    """`tensors` go by the mode's names. An input is whole, or lies as the plan takes it."""

    def __init__(
        self, mode: Mode, constants: Sequence[Tensor], tensors: Mapping[str, Tensor], trains: bool
    ) -> None:
        self.mode, self.own, self.trains = mode, mode.own, trains
        self.constants, self.values = list(constants), Values()
        self.ready: dict[str, Tensor] = {}
        self.rest: Iterator[None] = iter(())
        self.scale: Tensor = None
        self.has_begun = False
        self.unreached: set[str] = set()  # The gradients that only unused outputs lead to.
        for name, x in tensors.items():
            self._feed(name, x, self.values)

    def _feed(self, name: str, x: Tensor, values: Values) -> None:
        own, kept = self.own, self.mode.weights.by_name.get(name)
        for value, region in self.mode.starts[name]:
            if kept:
                flat = kept.holder.unwrap(x)
            else:
                flat = (
                    own.local(x).reshape([-1])
                    if own.is_distributed(x)
                    else take(own, own.local(x), region)
                )
            # The backward pass may need what it was before the model or the caller wrote to it.
            is_lent = self.trains and not self.mode.is_ahead and name in self.mode.inputs
            values[value] = flat.clone() if is_lent or name + NEW in self.mode.outputs else flat

    def _joined(self, parts: list[Tensor], end: End, shape: Sequence[int]) -> Tensor:
        """The batch, from its micro-batches."""
        dim = next(d for d, ranges in enumerate(end[0][1]) if ranges != end[1][1][d])
        sizes = [size // len(end) if d == dim else size for d, size in enumerate(shape)]
        joined = self.own.concat([part.reshape(sizes) for part in parts], dim)
        order = np.concatenate([indices(region[dim]) for _, region in end])
        if (np.diff(order) < 0).any():
            joined = self.own.select(
                joined, self.own.layer.constant(np.argsort(order), "int64"), dim
            )
        return joined.reshape([-1])

    def _advance(self, tasks: list[Task], values: Values) -> Iterator[None]:
        mode, parts = self.mode, dict[str, list[Tensor]]()
        for index, _, x in advance(tasks, self.constants, values):
            name = mode.result(index)
            if len(end := mode.ends[name]) == 1:
                self.ready[name] = x
            elif len(own := parts.setdefault(name, [])) + 1 < len(end):
                own.append(x)
            else:
                shape = (mode.outputs.get(name) or mode.given[name.removesuffix(GRAD)]).shape
                self.ready[name] = self._joined([*parts.pop(name), x], end, shape)
            del x
            yield

    def forward(self) -> list[Tensor]:
        """Each output's shard. With micro-batches, it makes a loss's gradients too."""
        mode, values = self.mode, self.values
        is_again = self.trains and mode.has_turns and not mode.is_ahead
        if self.trains and mode.is_ahead:
            (loss,) = mode.seeded
            self._feed(loss + GRAD, self.own.zeros([], mode.outputs[loss].dtype) + 1, values)
        tasks = mode.routines[self.trains and not is_again].passes[0]
        with self.own.as_planned():
            for _ in self._advance(tasks, dict(values) if is_again else values):
                pass
        rank = self.own.rank
        return [
            self.ready.pop(name).reshape(list(spec.local_shape(rank)))
            for name, spec in mode.outputs.items()
        ]

    def forward_in(self, context: Any) -> tuple[Tensor, ...]:
        """As the forward of an autograd node, whose context both frameworks spell alike."""
        context.step = self
        context.set_materialize_grads(False)
        # As tensors of their own, and no views, which could not be written to.
        results = {
            name: x.detach() for name, x in zip(self.mode.outputs, self.forward(), strict=True)
        }
        context.mark_non_differentiable(
            *[x for name, x in results.items() if name not in self.mode.seeded]
        )
        return tuple(results.values())

    def begin_backward(self, grads: Mapping[str, Tensor]) -> None:
        """From those of the outputs' shards. One that the caller has not used has None."""
        mode, own = self.mode, self.own
        if self.has_begun:
            raise RuntimeError(
                "this call's backward pass has run, and has freed its tensors; call the model again"
            )
        self.has_begun = True
        unused = [name for name in mode.seeded if grads[name] is None]
        grads = dict(grads) | {
            name: own.zeros(mode.outputs[name].local_shape(own.rank), mode.outputs[name].dtype)
            for name in unused
        }
        if mode.is_ahead:
            self.scale = grads[mode.seeded[0]]
            return
        for name in mode.seeded:
            spec, grad = mode.outputs[name], grads[name]
            self._feed(
                name + GRAD,
                grad if spec == replicated(spec) else own.distributed(grad, spec),
                self.values,
            )
        if not mode.has_turns:
            own.keep_apart(self.values, mode.routines[True].again, grads[mode.seeded[0]])
        tasks = mode.routines[True].passes[0 if mode.has_turns else 1]
        if unused:
            idle, busy = (
                {value for name in names for value, _ in mode.starts[name + GRAD]}
                for names in (unused, {*mode.seeded} - {*unused})
            )
            tasks, outputs = silenced(own, tasks, idle, busy)
            self.unreached = {*map(mode.result, outputs)}
        self.rest = self._advance(tasks, self.values)

    def gradient(self, name: str) -> Tensor:
        """It runs the backward pass only until that one is there."""
        mode = self.mode
        with self.own.as_planned():
            for _ in self.rest if name + GRAD not in self.ready or name == mode.trained[-1] else ():
                if name + GRAD in self.ready and name != mode.trained[-1]:
                    break
        grad = self.ready.pop(name + GRAD)
        if name + GRAD in self.unreached:
            return None
        if self.scale is not None:
            grad *= self.own.layer.cast(self.scale, self.own.layer.dtype(grad))
        kept = mode.weights.by_name.get(name)
        if kept and kept.is_distributed:
            return kept.holder.wrap(grad)
        return grad.reshape(list(mode.given[name].shape))
