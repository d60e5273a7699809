"""torch.export keeps only the forward of an autograd.Function, so its backward needs a look."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction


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
    has_context = function.setup_context is _SingleLevelFunction.setup_context
    grads = []
    try:
        for out in (function.apply(*given), function.forward(*[mock.Mock()] * has_context, *given)):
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

    def apply(function: Any, *arguments: Any) -> Any:
        if function is CheckpointFunction:
            return arguments[0](*arguments[2:])
        tensors = [x for x in arguments if torch.is_tensor(x)]
        # Export keeps a library's own op whole, and with it its gradient.
        is_lost = torch.is_grad_enabled() and function.__module__ != "torch._library.autograd"
        if is_lost and any(x.requires_grad for x in tensors):
            settings = repr([x for x in arguments if not torch.is_tensor(x)])
            met.setdefault((function, settings), (function, list(arguments)))
        return super(_SingleLevelFunction, function).apply(*arguments)

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply), create=True):
        yield
    for function, arguments in met.values():
        with torch.enable_grad():
            if not _is_derivative(function, arguments):
                raise ValueError(
                    f"the autograd.Function {function.__name__} has a backward of its own, which "
                    "torch.export drops; write it with detach(), or freeze the weights to import "
                    "the forward pass alone"
                )
