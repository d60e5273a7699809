"""The paddle.nn.Layer that `parallelize` returns."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import paddle
from paddle.autograd import PyLayer

from .._core import Plan
from .._frameworks.layer import Tensor
from .paddle_framework import the_framework
from .paddle_norm import mend_norm
from .paddle_optimizers import follow_optimizers
from .runner import Runner
from .step import Step


class _Tap(PyLayer):
    """One for each gradient, in a chain, so that autograd takes each as soon as it is made."""

    @staticmethod
    def forward(context: Any, step: Step, name: str, leaf: Tensor, token: Tensor) -> Tensor:
        context.step, context.leaf_name, context.is_wanted = step, name, not leaf.stop_gradient
        return paddle.zeros([1])

    @staticmethod
    def backward(context: Any, token: Tensor) -> tuple[Any, ...]:
        grad = context.step.gradient(context.leaf_name)
        return grad if context.is_wanted else None, token.clone()


class _Forward(PyLayer):
    @staticmethod
    def forward(context: Any, step: Step, token: Tensor) -> tuple[Tensor, ...]:
        return step.forward_in(context)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Tensor:
        step = context.step
        step.begin_backward(
            {
                name: x if x is None else step.own.local(x)
                for name, x in zip(step.mode.outputs, grads, strict=True)
            }
        )
        return paddle.zeros([1])


def _refuse_value(name: str, *_: Any, **__: Any) -> None:
    raise ValueError(
        f"{name} is held permuted, and set_value cannot tell in which order a value is; "
        "use set_state_dict"
    )


def _set_counted(target: weakref.ref[Any], value: Any) -> None:
    """Paddle's own does not count as a write."""
    x: Any = target()
    paddle.Tensor.set_value(x, value)
    x._bump_inplace_version()


class Parallel(paddle.nn.Layer):
    """It shares the model's sublayers, parameters and buffers."""

    def __init__(self, model: Any, plan: Plan, inputs: Any, weights: Any) -> None:
        super().__init__()
        self._runner = Runner(the_framework(), model, plan, inputs, weights)
        for name in (
            "_sub_layers",
            "_parameters",
            "_buffers",
            "_non_persistable_buffer_names_set",
            "_state_dict_hooks",
            "training",
        ):
            self.__dict__[name] = vars(model)[name]
        mend_norm()
        follow_optimizers(self._runner.weights)
        # So that the state dicts of the model and of its parts are right too.
        for module in {home[0] for kept in self._runner.weights.permuted for home in kept.homes}:
            module.register_state_dict_hook(self._true_tensors)
        for kept in self._runner.weights.permuted:
            kept.get().set_value = functools.partial(_refuse_value, kept.names[0])
        for layer in model.sublayers(include_self=True):
            for name in ("set_state_dict", "set_dict", "load_dict"):
                vars(layer)[name] = functools.partial(self._load, layer)

    def train(self, *mode: bool) -> Parallel:
        self._runner.model.train(*mode)
        self.training = self._runner.model.training
        return self

    def eval(self) -> Parallel:
        self._runner.model.eval()
        self.training = False
        return self

    def _true_tensors(self, state: Any) -> None:
        weights = self._runner.weights
        permuted = {id(kept.get()): kept for kept in weights.permuted}
        for name, x in state.items():
            if id(x) in permuted:
                state[name] = copy = weights.lend(permuted[id(x)])
                copy.set_value = functools.partial(_set_counted, weakref.ref(copy))

    def set_state_dict(self, state_dict: Any, *_: Any, **__: Any) -> tuple[list[str], list[str]]:
        """Gives the names that are missing, and those that it has no use for."""
        return self._load(self, state_dict)

    def _load(self, layer: Any, state_dict: Any, *_: Any, **__: Any) -> tuple[list[str], list[str]]:
        own, weights = self._runner.own, self._runner.weights
        names = layer.state_dict(use_hook=False)
        by_id = {id(kept.get()): kept for kept in weights.all}
        state = {
            name: weights.as_held(
                by_id[id(names[name])], x if own.is_tensor(x) else paddle.to_tensor(x)
            )
            for name, x in state_dict.items()
            if name in names
        }
        for name, x in state.items():
            own.assign(names[name], own.local(x).astype(names[name].dtype))
        return [name for name in names if name not in state], [
            name for name in state_dict if name not in names
        ]

    set_dict = load_dict = set_state_dict

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        runner = self._runner
        runner.before_eager_call(args, kwargs)
        mode, given = runner.prepare(args, kwargs, runner.admit)
        trains = paddle.is_grad_enabled() and len(mode.seeded) > 0
        named = dict(zip(mode.names, runner.brought(mode, given, trains), strict=True))
        step = Step(mode, [runner.next_draw(mode), *mode.constants[1:]], named, trains)
        if trains:
            token = paddle.zeros([1])
            token.stop_gradient = False
            for name in reversed(mode.trained):
                token = _Tap.apply(step, name, named[name], token)
            results = _Forward.apply(step, token)
        else:
            results = step.forward()
        made = [
            mode.update(name, x) if name in mode.updates else x
            for name, x in zip(mode.outputs, results, strict=True)
        ]
        return runner.returned(mode, made, given)
