"""Trains a model of PyTorch or Paddle by a plan.

C++ orders the plan's steps and works out each rank's part. A `routine` turns that into calls of a
`framework`, a `step` runs them, and each framework's module ties a step into its autograd.
"""

from __future__ import annotations

import importlib
import os
from typing import Any

from .._core import Plan
from .._import import comes_from


def parallelize(
    model: Any, plan: Plan, *, weights: str | os.PathLike[str] | None = None, inputs: Any = None
) -> Any:
    """A module that runs `model` by exactly the steps of `plan`. Every rank calls it.

    model: a torch.nn.Module or a paddle.nn.Layer, whose parameters become distributed tensors.
    plan: from autoshard or propagate, for the graph that import_model gives of this model.
    weights: safetensors or a distributed checkpoint, of which each rank reads its shards. Without
        it, the first rank's model has the values.
    inputs: the example that import_model got, if that had more than tensors by name.
    """
    if not isinstance(plan, Plan):
        raise TypeError(
            f"plan must be a Plan, from autoshard or propagate, not {type(plan).__name__}"
        )
    for package in ("torch", "paddle"):
        if comes_from(model, package) and hasattr(model, "forward"):
            return importlib.import_module(f"{__name__}.{package}_module").Parallel(
                model, plan, inputs, weights
            )
    raise TypeError(
        f"parallelize takes a torch.nn.Module or a paddle.nn.Layer, not {type(model).__name__}"
    )
