"""What a parallel module does, in either framework."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _core
from .._core import Graph, Plan
from .._frameworks.layer import Tensor
from .files import Source
from .fitting import Arguments, agreed, check_ranks, graph_of, refusal, replanned
from .framework import Framework
from .outputs import Outputs, form_of, mapped
from .routine import Lowering
from .step import Mode
from .weights import Weights


class Runner:
    def __init__(self, own: Framework, model: Any, plan: Plan, inputs: Any, path: Any) -> None:
        self.own, self.model, self.plan = own, model, plan
        with agreed(own, "plans", plan):
            check_ranks(own, plan)
            self.arguments, self.lowering = Arguments(own, model), Lowering(own)
            self.weights = Weights(self.lowering, model, plan)
            key = self._check_model(inputs)
            source = (
                None if path is None else Source(own, path, getattr(model, "base_model_prefix", ""))
            )
            self._check_values(source)
        own.join(plan.mesh)
        self.weights.distribute(source)
        self.planned = Mode(self.lowering, self.weights, plan)
        self.planned.form = self._form
        # By whether the model is training, and by the arguments that are no tensors.
        self.modes = {key: self.planned}
        # Replicas must draw alike, whatever each rank has seeded.
        self.draw = own.first_draw()
        self.has_run = False

    def _graph(self, inputs: Any) -> Graph:
        """It notes the tuples that the model returns, which a graph has flat."""
        self._form: Any = None

        def note(_: Any, __: Any, outputs: Any) -> None:
            self._form = form_of(outputs)

        hook = self.own.watch(self.model, note)
        try:
            return graph_of(self.model, inputs)
        finally:
            hook.remove()

    def _check_model(self, inputs: Any) -> tuple[Any, ...]:
        own, model, plan = self.own, self.model, self.plan
        if inputs is None:
            inputs = {
                name: own.stand_in(plan.given[name], role, wants_grad)
                for name, (role, wants_grad) in _core.roles(plan).items()
                if role == "input"
            }
        elif not isinstance(inputs, Mapping | tuple | list):
            inputs = (inputs,)
        named = (
            dict(inputs) if isinstance(inputs, Mapping) else self.arguments.named(tuple(inputs), {})
        )
        difference = _core.find_difference(plan, self._graph(inputs))
        is_training = model.training
        if difference and not is_training:  # As a pretrained model comes.
            modes = [(module, module.training) for _, module in own.modules(model)]
            try:
                model.train()
                is_training = not _core.find_difference(plan, self._graph(inputs))
            finally:
                for module, was_training in modes:
                    module.training = was_training
            difference = None if is_training else difference
        if difference:
            raise refusal(difference)
        if missing := [
            n
            for n, (role, _) in _core.roles(plan).items()
            if role != "input" and n not in self.weights.by_name
        ]:
            raise ValueError(
                f"{missing[0]} is no parameter or buffer of the model; register it as one"
            )
        self.modules = [module for _, module in own.modules(model)]
        flags = [module.training or is_training != model.training for module in self.modules]
        return (tuple(flags), self.arguments.split(named)[1])

    def _check_values(self, source: Source | None) -> None:
        stored = self.model.state_dict()
        for kept in self.weights.all:
            name = kept.names[0]
            if source is not None and source.has(kept):
                continue
            if source is not None and name in stored:
                raise ValueError(f"weights: {source.path} has no {name}")
            if not self.own.has_values(kept.get()) and name not in stored:
                self.own.initialise(self.model, kept.homes[0][0], kept.homes[0][1])
            if not self.own.has_values(kept.get()) and self.own.rank == 0:
                how = (
                    "make that buffer on a real device"
                    if source
                    else "give weights=, a checkpoint or safetensors"
                )
                raise ValueError(f"{name} has no values; {how}")

    def _check_inputs(self, mode: Mode, tensors: Mapping[str, Tensor]) -> None:
        for name in tensors:
            if name not in mode.inputs:
                raise ValueError(f"the plan has no input {name!r}, only {', '.join(mode.inputs)}")
        for name, (shape, dtype, text) in mode.types.items():
            if name not in tensors:
                raise ValueError(f"the plan needs the input {name!r}")
            x = tensors[name]
            if tuple(x.shape) != shape or x.dtype != dtype:
                raise ValueError(
                    f"the plan takes {name} as {text}, the whole batch, but it is "
                    f"{self.own.layer.dtype(x)}{list(x.shape)}"
                )

    def admit(self, key: tuple[Any, ...], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Mode:
        """For a call in another mode, or with other arguments, than it has met."""
        own, named = self.own, self.arguments.named(args, kwargs)
        names = {id(x): name for name, x in self.arguments.split(named)[0].items()}

        def stand_in(x: Any) -> Any:
            if (name := names.get(id(x))) is None:
                return x
            return own.stand_in(self.planned.inputs[name], "input", name not in self.planned.frozen)

        with own.as_usual():
            with self.weights.standing_in():
                graph = self._graph(mapped(named, stand_in))
            mode = self.planned
            if difference := _core.find_difference(self.plan, graph):
                if self.model.training:
                    raise refusal(difference)
                mode = Mode(self.lowering, self.weights, replanned(self.plan, graph))
                mode.form = self._form
        self.modes[key] = mode
        return mode

    def prepare(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], admit: Any
    ) -> tuple[Mode, list[Tensor]]:
        """The mode of a call, and the tensors that it takes."""
        tensors, others = self.arguments.split(self.arguments.named(args, kwargs))
        self._check_inputs(self.planned, tensors)
        key = (tuple([module.training for module in self.modules]), others)
        mode = self.modes[key] if key in self.modes else admit(key, args, kwargs)
        by_name = self.weights.by_name
        return mode, [
            tensors[name] if name in tensors else by_name[name].get() for name in mode.names
        ]

    def before_eager_call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        own = self.own
        if not self.has_run:
            tensors = self.arguments.split(self.arguments.named(args, kwargs))[0]
            batch = [
                own.layer.download(own.local(x).reshape([-1]).contiguous()).tobytes()
                for _, x in sorted(tensors.items())
                if not own.is_distributed(x)
            ]
            what = "batches; each passes the whole batch, or its shard as a distributed tensor"
            with agreed(own, what, hashlib.sha256(b"".join(batch)).digest()):
                self._check_inputs(self.planned, tensors)
            self.has_run = True
        self.weights.settle()
        self.weights.copies.check()

    def brought(self, mode: Mode, tensors: Sequence[Tensor], trains: bool) -> list[Tensor]:
        """As a Step takes them."""
        own, made = self.own, []
        for name, x in zip(mode.names, tensors, strict=True):
            if trains and name in mode.frozen and own.wants_grad(x):
                raise ValueError(
                    f"{name} wants a gradient, but was planned without one; import the model again"
                )
            if x.dtype != mode.dtypes[name]:
                raise ValueError(
                    f"the plan takes {name} as {mode.dtypes[name]}, but it is {x.dtype}; "
                    "cast the model before it is imported"
                )
            may_stay = own.is_distributed(x) and not mode.has_turns and name in mode.frozen
            is_ready = name not in mode.inputs or (
                may_stay and own.layout_of(x) == mode.inputs[name]
            )
            made.append(x if is_ready else own.whole(x))
        return made

    def next_draw(self, mode: Mode) -> Tensor:
        if mode.draws:
            self.draw = self.draw + 1
        return self.draw

    def returned(self, mode: Mode, results: Sequence[Tensor], tensors: Sequence[Tensor]) -> Any:
        named = dict(zip(mode.outputs, results, strict=True))
        for name, place in mode.updates.items():
            self.own.assign(tensors[place], named[name])
        outputs = [named[name] for name in mode.returned]
        if mode.form is not None:
            return mapped(mode.form, lambda x: outputs.pop(0) if x is ... else x)
        if not mode.is_positional:
            return Outputs(zip(mode.returned, outputs, strict=True))
        return tuple(outputs) if len(outputs) > 1 else outputs[0]
