"""Models of PyTorch, Paddle and Hugging Face as graphs.

An adapter turns its framework's ops into `values` through the `builder`, which applies the
`rewrites`, and `emit` writes them out.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from .._core import Graph, Mesh
from .._interop import from_framework

if TYPE_CHECKING:
    from .emit import Model

Progress = Callable[[int, int], None]

_PACKAGES = {"torch_model": "torch", "hugging_face": "transformers", "paddle_model": "paddle"}


def _adapter(name: str) -> Any:
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        raise ImportError(
            f"this model needs {error.name}: pip install 'shardwise[{_PACKAGES[name]}]'"
        ) from error


def comes_from(model: object, package: str) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(model).__mro__)


def _read(model: Any, inputs: Any, progress: Progress | None) -> Model:
    is_torch = comes_from(model, "torch")
    if not is_torch and not comes_from(model, "paddle"):
        raise TypeError(
            "import_model takes a model or an exported program of PyTorch or Paddle, or the name "
            f"or path of one, not {type(model).__name__}"
        )
    adapter = _adapter("torch_model" if is_torch else "paddle_model")
    if not hasattr(model, "forward"):
        if inputs is not None:
            raise ValueError("an exported program has its own inputs; leave them out")
        found = adapter.read_program(model)
    elif inputs is None:
        raise ValueError(f"give example inputs for {type(model).__name__}, as a tuple or a dict")
    else:
        found = adapter.read_model(model, inputs, progress)
    return cast("Model", found)


def import_model(
    model: Any,
    inputs: Any = None,
    *,
    mesh: Any = None,
    layouts: Mapping[str, str | Sequence[str] | Any] | str | None = None,
    batch: int | None = None,
    seq: int | None = None,
    dtype: Any = None,
    progress: Progress | None = None,
) -> Graph:
    """The graph of a model of PyTorch or Paddle. It needs no weights' values.

    model: a torch.nn.Module, ExportedProgram or .pt2 file; a paddle.nn.Layer or PIR program; or
        the name, folder or config.json of a model that transformers knows.
    inputs: example tensors, as a tuple or a dict. A model of transformers may have batch and seq
        instead, and if it is built here, a dtype.
    layouts: glob patterns of names with their placements, as for Graph.on, or "tp_plan".
    progress: called with the layers that are traced, and all.

    With an output named loss, the graph has that one alone, and plans the backward pass too.
    """
    from .emit import emit  # It imports NumPy, which would slow every command's start.

    if mesh is not None and not isinstance(mesh, Mesh):
        mesh = from_framework(mesh)
    if isinstance(layouts, str) and layouts != "tp_plan":
        raise ValueError(f'layouts is a mapping of patterns or "tp_plan", not {layouts!r}')
    if isinstance(layouts, str) and mesh is None:
        raise ValueError("tp_plan needs a mesh")
    if inputs is not None and not isinstance(inputs, Mapping | tuple | list):
        inputs = (inputs,)
    path = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if path and path.lower().endswith(".pt2"):
        model = _adapter("torch_model").load(path)
    elif path is not None:
        model, dtype = _adapter("hugging_face").build(path, dtype), None
    hub = _adapter("hugging_face") if comes_from(model, "transformers") else None
    if dtype is not None:
        raise ValueError(
            "dtype is for a model that is built from its config; cast this one yourself"
        )
    if (batch, seq) != (None, None) and (not hub or inputs is not None):
        raise ValueError("batch and seq are for a model of transformers without example inputs")
    if hub:
        inputs = hub.example_inputs(model, batch, seq) if inputs is None else inputs
        inputs = hub.without_cache(model, inputs)
    elif isinstance(layouts, str):
        raise ValueError("only a model of transformers has a tp_plan; give layouts by patterns")
    try:
        found = _read(model, inputs, progress)
        graph = emit(found)
    except RuntimeError as error:
        raise ValueError(f"the model cannot be imported: {error}") from error
    if graph.mesh and mesh and (graph.mesh.shape != mesh.shape):
        raise ValueError(f"the model's tensors lie on {graph.mesh!r}, but mesh is {mesh!r}")
    if hub and isinstance(layouts, str):
        data = [x.name for x in found.builder.inputs if x.attrs["role"] == "input" and x.shape]
        placed: Graph = hub.with_tp_plan(graph, model, mesh, data)
        return placed
    return graph.on(mesh, layouts) if mesh or layouts else graph  # type: ignore[arg-type]
