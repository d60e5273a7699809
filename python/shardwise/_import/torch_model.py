"""PyTorch's models, by way of torch.export."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves, tree_map_only

from .._interop import from_framework
from .builder import Builder
from .emit import Model
from .inputs import describe, first_line, loss_or_all
from .torch_experts import whole_experts
from .torch_functions import plain_gradients
from .torch_graph import Cell, Refusal, Walker, constant, type_of

_DIMS = {
    torch.nn.Linear: ("out_features", "in_features"),
    torch.nn.Embedding: ("num_embeddings", "embedding_dim"),
}


def _is_distributed(tensor: Any) -> bool:
    return type(tensor).__name__ == "DTensor"


@contextlib.contextmanager
def _without_data(model: Any, inputs: Any) -> Iterator[Any]:
    """Gives a model on the meta device, or with DTensors, whole stand-ins on the CPU for a while.

    The constants that it makes as it runs then have values. It yields the inputs likewise.
    """
    tensors = [*model.parameters(), *model.buffers(), *filter(torch.is_tensor, tree_leaves(inputs))]
    if not any(x.is_meta or _is_distributed(x) for x in tensors):
        yield inputs
        return
    mode, made = FakeTensorMode(allow_non_fake_inputs=True), {}

    def stand_in(tensor: Any) -> Any:
        if id(tensor) not in made:
            with mode:
                empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                empty.requires_grad_(tensor.requires_grad)
                is_weight = isinstance(tensor, torch.nn.Parameter)
                made[id(tensor)] = (
                    torch.nn.Parameter(empty, empty.requires_grad) if is_weight else empty
                )
        return made[id(tensor)]

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            for holder in (module._parameters, module._buffers, vars(module)):
                for name, x in list(holder.items()):
                    if torch.is_tensor(x) and (holder is not vars(module) or x.is_meta):
                        undo.callback(holder.__setitem__, name, x)
                        holder[name] = stand_in(x)
            # Those by which PyTorch's own parallel styles move tensors.
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                own = {
                    k: h
                    for k, h in hooks.items()
                    if not h.__module__.startswith("torch.distributed")
                }
                undo.callback(hooks.update, dict(hooks))
                hooks.clear()
                hooks.update(own)
        yield tree_map_only(torch.Tensor, stand_in, inputs)


def export(model: Any, inputs: Any) -> Any:
    with _without_data(model, inputs) as given:
        args, kwargs = ((), dict(given)) if isinstance(given, Mapping) else (tuple(given), {})
        # Export would take two arguments that are one tensor for one input.
        args, kwargs = tree_map_only(
            torch.Tensor,
            lambda x: x.detach().clone().requires_grad_(x.requires_grad),
            (args, kwargs),
        )
        try:
            with torch.enable_grad():
                return torch.export.export(model, args, kwargs, strict=False)
        except Exception as error:
            name = type(model).__name__
            raise ValueError(f"{name} does not export: {first_line(error)}") from error


def _output_names(program: Any, count: int) -> list[str]:
    spec = program.call_spec.out_spec
    keys = getattr(spec.context, "_fields", spec.context)
    if isinstance(keys, list) and keys and isinstance(keys[0], list):  # A dataclass.
        keys = keys[0]
    children = spec.children() if keys else []
    if not isinstance(keys, list | tuple) or len(keys) != len(children):
        return [f"out{i}" for i in range(count)]
    return [
        str(key) if child.num_leaves == 1 else f"{key}.{i}"
        for key, child in zip(keys, children, strict=True)
        for i in range(child.num_leaves)
    ]


class _Reader:
    def __init__(self, program: Any, model: Any, inputs: Any) -> None:
        self.program, self.model, self.b = program, model, Builder()
        self.state = {**program.constants, **program.state_dict}
        if model is not None:
            self.state |= dict(model.named_parameters(remove_duplicate=False))
            self.state |= dict(model.named_buffers(remove_duplicate=False))
        self.examples = iter(tree_leaves(inputs))
        self.tied: dict[object, Cell] = {}
        self.cells: dict[Any, Cell] = {}  # By the values with which they start.
        self.specs: dict[Any, Any] = {}
        kinds = [spec.kind for spec in program.graph_signature.input_specs]
        names = program.module_call_graph[0].signature.forward_arg_names or []
        self.names = iter(names if len(names) == kinds.count(InputKind.USER_INPUT) else [])

    def _add(self, role: str, name: str, tensor: Any, like: Any, **options: Any) -> Cell:
        value = self.b.input(role, name, *type_of(like), **options)
        if _is_distributed(tensor):
            self.specs[value] = from_framework(tensor)
        self.cells[value] = Cell(value)
        return self.cells[value]

    def _dims(self, name: str, rank: int) -> Any:
        owner, _, own = name.rpartition(".")
        module = self.model.get_submodule(owner) if self.model is not None else None
        dims = next((dims for kind, dims in _DIMS.items() if isinstance(module, kind)), None)
        return dims[:rank] if dims and own in ("weight", "bias") and rank < 3 else None

    def _kept(self, spec: Any, like: Any) -> Cell:
        tensor = self.state[spec.target]
        key: object = id(tensor)
        if self.model is None and tensor.numel():
            key = (
                tensor.untyped_storage()._cdata,
                tensor.storage_offset(),
                tensor.shape,
                tensor.stride(),
            )
        if key in self.tied:
            return self.tied[key]
        has_values = not tensor.is_meta and type(tensor).__name__ != "FakeTensor"
        if spec.kind == InputKind.PARAMETER:
            options = {"grad": tensor.requires_grad, "dims": self._dims(spec.target, like.ndim)}
            cell = self._add("weight", spec.target, tensor, like, **options)
        elif spec.kind == InputKind.CONSTANT_TENSOR and has_values:
            cell = Cell(constant(self.b, tensor))
        else:
            cell = self._add("buffer", spec.target, tensor, like)
        return self.tied.setdefault(key, cell)

    def _given(self, node: Any) -> Cell:
        example: Any
        name, like, example = (
            next(self.names, node.name),
            node.meta["val"],
            next(self.examples, None),
        )
        if not torch.is_tensor(like):
            return Cell(like)
        is_real = torch.is_tensor(example) and type(example) is torch.Tensor and not example.is_meta
        is_flags = bool(((example == 0) | (example == 1)).all()) if is_real else None
        options = describe(name, *type_of(like), is_flags)
        return self._add(
            "input",
            name,
            example,
            like,
            grad=bool(getattr(example, "requires_grad", False)),
            **options,
        )

    def read(self) -> Model:
        signature = self.program.graph_signature
        nodes = self.program.graph.find_nodes(op="placeholder")
        pairs = list(zip(signature.input_specs, nodes, strict=True))
        cells = {
            node: self._given(node) for spec, node in pairs if spec.kind == InputKind.USER_INPUT
        }
        for spec, node in pairs:
            if spec.kind in (InputKind.TOKEN, InputKind.CUSTOM_OBJ):
                raise Refusal(f"its input {node.name} is no tensor")
            if node not in cells:
                cells[node] = self._kept(spec, node.meta["val"])
        outputs = Walker(self.b).run(self.program.graph_module, [cells[node] for node in nodes])
        results = list(zip(signature.output_specs, outputs, strict=True))
        own = [cell for spec, cell in results if spec.kind == OutputKind.USER_OUTPUT]
        named = zip(_output_names(self.program, len(own)), own, strict=True)
        wanted = loss_or_all({name: cell for name, cell in named if isinstance(cell, Cell)})
        updates = {x.name: cell.read() for x, cell in self.cells.items() if cell.read() is not x}
        updates |= {
            spec.target: cell.read() for spec, cell in results if "MUTATION" in spec.kind.name
        }
        return Model(
            self.b, {name: cell.read() for name, cell in wanted.items()}, updates, self.specs
        )


def read_program(program: Any, model: Any = None, inputs: Any = None) -> Model:
    try:
        return _Reader(program, model, program.example_inputs if model is None else inputs).read()
    except Refusal as error:
        raise ValueError(f"the model cannot be imported: {error.args[0]}") from None


def read_model(model: Any, inputs: Any, progress: Any) -> Model:
    with contextlib.ExitStack() as undo:
        lists = [x for x in model.modules() if isinstance(x, torch.nn.ModuleList)]
        layers = max(lists, key=len, default=()) if progress else ()
        for i, layer in enumerate(layers):
            hook = layer.register_forward_hook(lambda *_, i=i: progress(i + 1, len(layers)))
            undo.callback(hook.remove)
        with plain_gradients(), whole_experts(model):
            program = export(model, inputs)
    return read_program(program, model, inputs)


def load(path: str) -> Any:
    with contextlib.suppress(ImportError):
        import transformers.modeling_outputs  # noqa: F401  A program may return its classes.
    try:
        return torch.export.load(path)
    except Exception as error:
        raise ValueError(
            f"{path} is no program that PyTorch can load: {first_line(error)}"
        ) from None
