"""torch.export keeps only the forward of an autograd.Function, so its backward needs a look."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import Function, FunctionMeta
from torch.utils.checkpoint import CheckpointFunction


def _takes_context(function: Any) -> bool:
    return function.setup_context is Function.setup_context


def _is_derivative(function: Any, arguments: list[Any]) -> bool:
    """Whether its backward gives what autograd makes of its forward, on small tensors."""
    generator = torch.Generator().manual_seed(0)

    def drawn(x: Any) -> Any:
        if not torch.is_tensor(x):
            return x
        shape = [min(size, 6) for size in x.shape]
        if not x.is_floating_point():
            return torch.randint(2, shape, generator=generator).to(x.dtype)
        return (3 * torch.randn(shape, generator=generator)).requires_grad_(x.requires_grad)

    given = [drawn(x) for x in arguments]
    wanted = [x for x in given if torch.is_tensor(x) and x.requires_grad]
    context = [mock.Mock()] * _takes_context(function)
    grads = []
    try:
        for out in (function.apply(*given), function.forward(*context, *given)):
            outputs = [y for y in (out if isinstance(out, tuple) else [out]) if y.requires_grad]
            loss = sum((y * (3 * torch.arange(y.numel()).cos()).view_as(y)).sum() for y in outputs)
            grads.append(torch.autograd.grad(loss, wanted, materialize_grads=True))
    except Exception:  # It is the model's own code, on tensors that it may not take.
        return False
    return all(torch.allclose(a, b, 1e-4, 1e-5, True) for a, b in zip(*grads, strict=True))


@contextlib.contextmanager
def plain_gradients() -> Iterator[None]:
    """Around an export. It then refuses a function whose gradient would be lost."""
    met: dict[object, tuple[Any, list[Any]]] = {}

    had_grad: dict[object, bool] = {}

    def note(function: Any, arguments: list[Any]) -> None:
        # Export keeps a library's own op whole, and with it its gradient.
        is_lost = had_grad.pop(function, True) and function.__module__ != "torch._library.autograd"
        if is_lost and any(torch.is_tensor(x) and x.requires_grad for x in arguments):
            settings = repr([x for x in arguments if not torch.is_tensor(x)])
            met.setdefault((function, settings), (function, arguments))

    # A model may hold `apply` from before, and that may be C++. But it looks these two up on the
    # class: the first while the caller's grad mode still holds.
    def look_up(function: Any, name: str) -> Any:
        found = type.__getattribute__(function, name)
        if name == "_backward_cls":
            had_grad[function] = torch.is_grad_enabled()
        if name != "forward":
            return found

        @functools.wraps(found)
        def forward(*arguments: Any, **named: Any) -> Any:
            given = inspect.signature(found).bind(*arguments, **named).args
            note(function, list(given[_takes_context(function) :]))
            return found(*arguments, **named)

        return forward

    with (
        mock.patch.object(FunctionMeta, "__getattribute__", look_up),
        mock.patch.object(CheckpointFunction, "apply", lambda run, _, *given: run(*given)),
    ):
        yield
    for function, arguments in met.values():
        with torch.enable_grad():
            if not _is_derivative(function, arguments):
                raise ValueError(
                    f"the autograd.Function {function.__name__} has a backward of its own, which "
                    "torch.export drops; write it with detach(), or freeze the weights to import "
                    "the forward pass alone"
                )
