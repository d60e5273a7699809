"""The torch.nn.Module that `parallelize` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._core import Plan
from .._frameworks.layer import Tensor
from .runner import Runner
from .shards import replicated
from .step import MODES, Step
from .torch_framework import Torch
from .torch_optimizers import follow_optimizers
from .weights import Kept, Weights


class _Tap(torch.autograd.Function):
    """One for each gradient, in a chain, so that autograd takes each as soon as it is made."""

    @staticmethod
    def forward(context: Any, step: Step, name: str, leaf: Tensor, token: Tensor) -> Tensor:
        context.step, context.leaf_name = step, name
        context.save_for_backward(leaf)
        return token.new_empty(0)

    @staticmethod
    def backward(context: Any, token: Tensor) -> tuple[Any, ...]:
        _ = context.saved_tensors  # It raises if the leaf has been written to since.
        return None, None, context.step.gradient(context.leaf_name), token


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, step: Step, token: Tensor) -> tuple[Tensor, ...]:
        context.token_device = token.device
        return step.forward_in(context)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *grads: Tensor) -> tuple[Any, ...]:
        context.step.begin_backward(dict(zip(context.step.mode.outputs, grads, strict=True)))
        return None, torch.empty(0, dtype=torch.float32, device=context.token_device)


@torch.compiler.allow_in_graph
def _call(
    number: int, constants: Sequence[Tensor], tensors: Sequence[Tensor], trains: bool
) -> list[Tensor]:
    """The compiler traces the calls that this makes, and not its Python."""
    mode = MODES[number]
    own: Any = mode.own
    named = dict(zip(mode.names, tensors, strict=True))
    step = Step(mode, constants, named, trains)
    if trains:
        token = torch.empty(0, dtype=torch.float32, device=own.device, requires_grad=True)
        for name in reversed(mode.trained):
            token = _Tap.apply(step, name, named[name], token)
        results = _Forward.apply(step, token)
    else:
        with torch.no_grad():
            results = step.forward()
    made = []
    for (name, spec), x in zip(mode.outputs.items(), results, strict=True):
        if name in mode.updates:
            made.append(mode.update(name, x))
        elif spec == replicated(spec):
            made.append(x)
        else:
            theirs = own.spec(spec, x.dtype)
            made.append(
                DTensor.from_local(
                    x, theirs.mesh, theirs.placements, shape=theirs.shape, stride=theirs.stride
                )
            )
    return made


@torch.library.custom_op("shardwise::check_copies", mutates_args=["token"])
def _check_copies(number: int, token: torch.Tensor) -> None:
    """A compiled call runs no other Python. The compiler keeps an op that claims to write."""
    MODES[number].weights.copies.check()


def _follow_state_dicts(weights: Weights, kept: Kept, module: Any, name: str) -> None:
    """On the module that has the tensor, so that those of the model's parts are right too."""

    def saved(owner: Any, state: Any, prefix: str, _: Any) -> None:
        if prefix + name in state:
            x = getattr(owner, name)  # A deep copy of the model has these hooks too.
            state[prefix + name] = (
                weights.lend(kept) if x is kept.get() else kept.holder.to_saved(x)
            )

    def loaded(state: Any, prefix: str, *_: Any) -> None:
        if prefix + name in state:
            state[prefix + name] = weights.as_held(kept, state[prefix + name])

    if kept.holder.is_permuted:
        module._register_state_dict_hook(saved)
    module._register_load_state_dict_pre_hook(loaded)


class Parallel(torch.nn.Module):
    """It shares the model's submodules, parameters and buffers."""

    def __init__(self, model: Any, plan: Plan, inputs: Any, weights: Any) -> None:
        super().__init__()
        self._runner = runner = Runner(Torch(), model, plan, inputs, weights)
        for name in (
            "_modules",
            "_parameters",
            "_buffers",
            "_non_persistent_buffers_set",
            "_state_dict_hooks",
            "_load_state_dict_pre_hooks",
            "training",
        ):
            self.__dict__[name] = vars(model)[name]
        if "config" in vars(model):
            self.config = model.config
        self._token = torch.zeros(1, device="cpu")
        self._admit = torch.compiler.disable(runner.admit)
        for kept in runner.weights.all:
            for module, name in kept.homes:
                _follow_state_dicts(runner.weights, kept, module, name)
        follow_optimizers(runner.weights)

    def train(self, mode: bool = True) -> Parallel:
        self._runner.model.train(mode)
        self.training = mode
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        runner = self._runner
        if not torch.compiler.is_compiling():
            runner.before_eager_call(args, kwargs)
        mode, given = runner.prepare(args, kwargs, self._admit)
        if torch.compiler.is_compiling() and runner.weights.permuted:
            _check_copies(mode.number, self._token)
        trains = torch.is_grad_enabled() and len(mode.seeded) > 0
        tensors = runner.brought(mode, given, trains)
        results = _call(mode.number, [runner.next_draw(mode), *mode.constants[1:]], tensors, trains)
        return runner.returned(mode, results, given)
