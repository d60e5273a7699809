"""A rank's share of a plan, as a list of calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._core import Plan, TensorSpec
from .._frameworks.call import Region
from .._frameworks.layer import Tensor, accumulator
from . import attention, experts, kernels  # noqa: F401  They fill the device's tables.
from .device import OPS, TrainingDevice
from .framework import Framework
from .moves import Dispatch, Move, Passage, dispatched
from .trace import Constants, Trace, Traced

Values = dict[int, Any]
End = Sequence[tuple[int, Region]]  # A value, and what it holds, for each micro-batch or for all.


class Unit(NamedTuple):
    """As in train/agenda.h, with the kind, op and layouts of its first step."""

    kind: str
    op: str
    source: TensorSpec
    target: TensorSpec
    reads: list[tuple[str, int]]  # Dtypes and sizes.
    writes: list[tuple[str, int]]
    draws: bool
    draws_alike: bool
    dispatch: tuple[Any, ...] | None


class Task(NamedTuple):
    run: Callable[..., Sequence[Any]]
    reads: Sequence[int]
    writes: Sequence[int]
    frees: Sequence[int]
    emits: tuple[int, int] | None  # The output, and the micro-batch.


def _same(_: object, x: Tensor) -> Sequence[Tensor]:
    return (x,)


def _copied(_: object, x: Tensor) -> Sequence[Tensor]:
    return (x.clone(),)


class Lowering:
    """Makes the calls of one process. Like steps share them, in all its routines."""

    def __init__(self, own: Framework) -> None:
        self.own, self.constants = own, Constants(own.layer)
        self.device = TrainingDevice(own)
        self.native = _core.python_device(self.device)
        self._known: dict[object, Any] = {}

    def move(self, agenda: _core.Agenda, index: int, unit: Unit) -> Move:
        if (key := (unit.kind, unit.source, unit.target)) not in self._known:
            passage, sizes = Passage(*agenda.passage(index)), (unit.reads[0][1], unit.writes[0][1])
            self._known[key] = Move(self.own, self.constants, passage, unit.target, sizes)
        move: Move = self._known[key]
        return move

    def kernels(self, agenda: _core.Agenda, index: int, unit: Unit, turn: int) -> Traced:
        if (
            key := (unit.target.mesh, unit.draws_alike, agenda.signature(index, turn))
        ) not in self._known:
            traced = (
                None if unit.draws or unit.dispatch else self._traced(agenda, index, unit, turn)
            )
            self._known[key] = traced or self._untraced(agenda, index, unit, turn)
        known: Traced = self._known[key]
        return known

    def _traced(self, agenda: _core.Agenda, index: int, unit: Unit, turn: int) -> Traced | None:
        trace = Trace(self.constants)
        device = TrainingDevice(self.own, trace)
        reads = [device.holding(trace.input(*read), read[0]) for read in unit.reads]
        try:
            writes = agenda.launch(index, turn, _core.python_device(device), reads, 0)
        except Exception:
            if trace.needs_values:
                return None
            raise
        return trace.finish([shard.tensor for shard in writes])

    def _untraced(self, agenda: _core.Agenda, index: int, unit: Unit, turn: int) -> Traced:
        """It is lowered anew for each step."""
        own, device = self.own, self.device

        def launch(draw: Tensor, *given: Tensor) -> list[Tensor]:
            reads = [
                device.holding(x, dtype) for x, (dtype, _) in zip(given, unit.reads, strict=True)
            ]
            device.draws_alike = unit.draws_alike
            writes = agenda.launch(index, turn, self.native, reads, int(draw) if unit.draws else 0)
            return own.apart([shard.tensor for shard in writes], given)

        run: Callable[..., list[Tensor]] = launch
        if unit.dispatch:
            dispatch = Dispatch(*unit.dispatch)
            group = own.group(unit.target.mesh, dispatch.axes)
            routes = functools.partial(agenda.routes, index)
            run = dispatched(own, dispatch, group, routes, launch)
        unseen = own.run_unseen(run, unit.writes)
        return Traced(lambda constants, *x: unseen(constants[0], *x), [None] * len(unit.writes))

    def add(self, _: object, term: Tensor, total: Tensor) -> Sequence[Tensor]:
        return (total.add_(self.own.layer.widen(term)),)

    def cast(self, dtype: str) -> Callable[..., Sequence[Tensor]]:
        return lambda _, x: (self.own.layer.cast(x, dtype),)


class Routine:
    """For the outputs that are `wanted`. With one micro-batch, it has two `passes`."""

    def __init__(self, lowering: Lowering, plan: Plan, wanted: list[bool]) -> None:
        agenda = _core.Agenda(plan, lowering.own.rank, wanted, list(OPS))
        self.inputs: list[End] = agenda.inputs()
        self.outputs: list[End] = agenda.outputs()
        self.draws = False
        self.passes: tuple[list[Task], list[Task]] = ([], [])
        units = [Unit(*fields) for fields in agenda.units()]
        # By value, the memory that it may share. Others may write to a sum or to an output, so
        # those are copied unless no input and no other value has it.
        memory: dict[int, object] = {value: None for end in self.inputs for value, _ in end}
        for kind, index, turn, is_backward, reads, writes, frees in agenda.tasks():
            aliases: Sequence[int | None] = [None] * len(writes)
            if kind == "emit" or (kind == "add" and turn == 0):
                shared = memory[reads[0]]
                is_own = (
                    shared is not None
                    and reads[0] in frees
                    and [*memory.values()].count(shared) == 1
                )
                run: Any = _same if is_own else _copied
                if (
                    kind == "add"
                    and (wide := accumulator(units[index].target.dtype))
                    != units[index].target.dtype
                ):
                    run = lowering.cast(wide)
            elif kind == "add":
                run = lowering.add
            elif (unit := units[index]).kind == "accumulate":
                run = lowering.cast(unit.target.dtype)
            elif unit.op:
                run, aliases = lowering.kernels(agenda, index, unit, turn)
                self.draws |= unit.draws
            else:
                move = lowering.move(agenda, index, unit)
                is_local = unit.kind in ("slice", "make_partial")
                run = move.finish if kind == "finish" else move.at_once if is_local else move.start
                aliases = [0 if move.unpack.aliases[0] == 0 else None]
            made = [object() if alias is None else memory[reads[alias]] for alias in aliases]
            memory.update(zip(writes, made, strict=True))
            for value in frees:
                del memory[value]
            task = Task(run, reads, writes, frees, (index, turn) if kind == "emit" else None)
            self.passes[is_backward and plan.microbatches == 1].append(task)
        self.again = self._read_again(self.inputs[len(_core.roles(plan)) :])

    def _read_again(self, seeds: list[End]) -> set[int]:
        """The forward values from which the backward pass makes something with no gradient."""
        follows, made, again = {value for end in seeds for value, _ in end}, set[int](), set[int]()
        for task in self.passes[1]:
            if follows.intersection(task.reads):
                follows.update(task.writes)
            else:
                again |= {*task.reads} - made
            made.update(task.writes)
        return again


def silenced(
    own: Framework, tasks: list[Task], idle: set[int], busy: set[int]
) -> tuple[list[Task], set[int]]:
    """What follows from `idle` values and from no `busy` one counts as zero, even if it is NaN.

    It gives the outputs that are so, too.
    """

    def zeroed(task: Task, constants: list[Tensor], *given: Tensor) -> Sequence[Any]:
        read = [
            own.zeros(x.shape, own.layer.dtype(x)) if value in idle else x
            for value, x in zip(task.reads, given, strict=True)
        ]
        return task.run(constants, *read)

    made, outputs = [], set[int]()
    for task in tasks:
        if busy.intersection(task.reads):
            busy.update(task.writes)
            task = task._replace(run=functools.partial(zeroed, task))
        elif idle.intersection(task.reads):
            idle.update(task.writes)
            outputs.update(task.emits[:1] if task.emits else ())
        made.append(task)
    return made, outputs


def advance(
    tasks: list[Task], constants: list[Tensor], values: Values
) -> Iterator[tuple[int, int, Tensor]]:
    """Works through them, and stops at each output. Only `values` keeps a tensor alive."""
    for run, reads, writes, frees, emits in tasks:
        made = list(run(constants, *[values[value] for value in reads]))
        values.update(zip(writes, made, strict=False))
        for value in frees:
            del values[value]
        if emits:
            yield *emits, made.pop()
        del made
