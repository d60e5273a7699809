"""Walks an FX graph of ATen ops, in which tensors may be views and be written to."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map_only

from . import fallback
from .builder import Builder
from .fallback import mapped
from .torch_fallback import stored
from .torch_ops import convert, dtype_name
from .values import Value

_CHECKS = ("_assert", "sym_constrain", "_functional_assert")
_MOST_NESTED = 8  # Decompositions, of which some lead back to themselves.


class Refusal(Exception):
    """An op that cannot be imported, not even to run through PyTorch."""


class Cell:
    """A tensor. A view follows its base, by `view`, and writes to it, by `unview`."""

    def __init__(
        self,
        value: Any,
        base: Cell | None = None,
        view: Callable[[Any], Any] | None = None,
        unview: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        self._value, self._base, self._view, self._unview = value, base, view, unview
        self._seen = base and base.read()

    def read(self) -> Any:
        if self._base and self._view and self._seen is not (now := self._base.read()):
            self._value, self._seen = self._view(now), now
        # It matters only if an output depends on it.
        if isinstance(self._value, Refusal):
            raise self._value
        return self._value

    def write(self, value: Any) -> None:
        if not self._base:
            self._value = value
        elif isinstance(value, Refusal):
            self._base.write(value)
        elif self._unview:
            self._base.write(self._unview(self._base.read(), value))
        else:
            self._base.write(Refusal("it writes through a view that cannot be undone"))


def _read(argument: Any) -> Any:
    return argument.read() if isinstance(argument, Cell) else argument


def type_of(tensor: Any) -> tuple[tuple[int, ...], str]:
    if not torch.is_tensor(tensor):
        raise Refusal("it gives a number that depends on the data, and a graph needs fixed ones")
    if not all(type(size) is int for size in tensor.shape):
        raise Refusal(
            f"its shape {list(tensor.shape)} is dynamic or depends on the data, and a graph "
            "needs fixed sizes"
        )
    if tensor.is_complex() or (tensor.dtype.itemsize == 1 and tensor.is_floating_point()):
        raise Refusal(f"Shardwise has no {tensor.dtype}")
    return tuple(tensor.shape), dtype_name(tensor.dtype)


def constant(b: Builder, tensor: Any) -> Value:
    values = tensor.detach().cpu()
    return b.constant(
        (values.double() if values.is_floating_point() else values).numpy(), type_of(tensor)[1]
    )


def _base_of(result: Any, given: Any, examples: Any) -> Cell | None:
    """The argument whose memory the result shares."""
    storages = {x.untyped_storage()._cdata for x in tree_leaves(result) if torch.is_tensor(x)}
    for cell, x in zip(tree_leaves(given), tree_leaves(examples), strict=True):
        if torch.is_tensor(x) and x.untyped_storage()._cdata in storages:
            return cell  # type: ignore[no-any-return]
    return None


def _pure(op: Any) -> Any:
    """The op that returns what `op` writes to its first argument."""
    name = op.__name__.partition(".")[0]
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    types = [str(a.type) for a in op._schema.arguments]
    for each in (getattr(packet, key) for key in (packet.overloads() if packet else ())):
        if not each._schema.is_mutable and [str(a.type) for a in each._schema.arguments] == types:
            return each
    return None


class Walker:
    def __init__(self, b: Builder) -> None:
        self._b = b
        self._decomposed: dict[str, Any] = {}
        self._functions = {**decomposition_table, **core_aten_decompositions()}
        self._depth = 0
        self._records = True  # Whether autograd would.

    def run(self, module: Any, inputs: Sequence[Cell]) -> list[Any]:
        """The cells of the outputs, or the numbers that stand there."""
        cells: dict[Any, Any] = {}
        given = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                cells[node] = next(given)
            elif node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                cells[node] = Cell(constant(self._b, found)) if torch.is_tensor(found) else found
            elif node.op == "call_function":
                if not self._depth and (stack := node.meta.get("nn_module_stack")):
                    self._b.module = next(reversed(stack.values()))[0]
                cells[node] = self._node(node, cells)
        return [cells.get(x, x) for x in tree_leaves(module.graph.output_node().args)]

    def _node(self, node: Any, cells: dict[Any, Any]) -> Any:
        op, (args, kwargs) = node.target, torch.fx.map_arg((node.args, node.kwargs), cells.get)
        name = getattr(op, "__name__", str(op))
        if name.startswith(_CHECKS):
            return None
        if name in ("wrap_with_set_grad_enabled", "wrap_with_autocast"):
            place = next(i for i, x in enumerate(args) if isinstance(x, torch.fx.GraphModule))
            before = self._records
            records = self._records = before if name == "wrap_with_autocast" else args[0]
            outputs = self.run(args[place], args[place + 1 :])
            self._records = before
            return [x if records or x in args else self._detached(x) for x in outputs]
        if op is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        writes = isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable
        try:
            if op is operator.getitem:
                pick, i = operator.itemgetter(args[1]), args[1]
                return Cell(
                    pick(args[0].read()), args[0], pick, lambda old, x: [*old[:i], x, *old[i + 1 :]]
                )
            if not isinstance(op, torch._ops.OpOverload):
                raise Refusal("it is control flow, or works on sizes that are not fixed")
            return self._op(node, args, kwargs)
        except Refusal as error:
            if len(error.args) == 1:
                error.args = (f"{op} in {self._b.module or 'the model'}: {error}", None)
            for cell in tree_leaves(args) if writes else ():
                if isinstance(cell, Cell):
                    cell.write(error)
            return Cell(error)

    def _detached(self, cell: Any) -> Any:
        try:
            return Cell(self._b.detach(cell.read())) if isinstance(cell, Cell) else cell
        except Refusal:
            return cell

    def _op(self, node: Any, args: Any, kwargs: Any) -> Cell:
        op, result, schema = node.target, node.meta.get("val"), node.target._schema
        examples = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
        written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        pure = _pure(op) if written else op
        if written and (written != [schema.arguments[0].name] or not pure):
            if found := self._decompose(op, (args, kwargs), examples):
                return found
            raise Refusal("it writes to its arguments, and PyTorch cannot decompose it")
        cells = {a.name: a.default_value for a in schema.arguments}
        cells |= dict(zip(cells, args, strict=False)) | kwargs
        arguments = {name: mapped(x, _read) for name, x in cells.items()}
        mapped(result, lambda x: x is None or type_of(x))
        try:
            cell = Cell(self._converted(pure, arguments, result))
        except (IndexError, ValueError):
            found = self._decompose(pure, (args, kwargs), examples)
            if found and not written and not isinstance(result, list | tuple):
                return found
            cell = found or Cell(self._through_pytorch(pure, arguments, result))
        if written and torch.Tag.inplace_view not in op.tags:
            target: Cell = args[0]
            value = self._fitted(cell.read(), result)
            target.write(value if self._records else self._b.unrecorded(target.read(), value))
            return target
        # A trace copies where the real op, with nothing to drop, returns its argument.
        if "dropout" in op.__name__ and cell.read() is args[0].read():
            return args[0]  # type: ignore[no-any-return]
        if not (base := _base_of(result, (args, kwargs), examples)):
            return cell
        if base is not args[0]:
            return Cell(cell.read(), base, lambda _: Refusal(f"{op} views what is then written to"))
        view = functools.partial(self._viewed, pure, arguments, result)
        if cell.read() is base.read() and "detach" not in op.__name__:
            return Cell(cell.read(), base, view, lambda _, x: x)
        return Cell(cell.read(), base, view, self._unview(pure, arguments, result))

    def _converted(self, op: Any, arguments: dict[str, Any], result: Any) -> Any:
        if op.namespace == "shardwise":
            return self._b.call(op.__name__.partition(".")[0], *arguments.values())
        if op.namespace not in ("aten", "prims"):
            raise ValueError("it is a library's own")
        return self._fitted(convert(self._b, op.__name__, arguments, result), result)

    def _viewed(self, op: Any, arguments: dict[str, Any], result: Any, base: Any) -> Any:
        """The same view of another base."""
        try:
            return self._converted(op, arguments | {next(iter(arguments)): base}, result)
        except ValueError:
            return Refusal(f"{op} views a tensor that is then written to")

    def _fitted(self, made: Any, result: Any) -> Any:
        """In the dtypes that PyTorch gives."""
        if isinstance(result, list | tuple):
            if not isinstance(made, list):
                raise ValueError("it has more results than ours")
            return [self._fitted(*pair) for pair in zip(made, result, strict=True)]
        shape, dtype = type_of(result)
        if made.shape != shape:
            raise ValueError(f"we make the shape {made.shape}, and PyTorch {shape}")
        return self._b.cast(made, dtype)

    def _unview(self, op: Any, arguments: dict[str, Any], result: Any) -> Any:
        b, (name, _, _) = self._b, op.__name__.partition(".")
        base = next(iter(arguments.values()))
        if name in ("slice", "select"):
            like = torch.empty(base.shape, dtype=result.dtype, device="meta")
            rest = dict(list(arguments.items())[1:])
            return lambda x, src: convert(
                b, f"{name}_scatter", {"self": x, "src": src, **rest}, like
            )
        if name in ("transpose", "t"):
            return lambda _, x: convert(b, op.__name__, arguments | {"self": x}, result)
        if name in ("split", "split_with_sizes", "chunk"):
            return lambda _, pieces: b.concat(pieces, arguments["dim"])
        if name == "permute":
            perm = [d % base.rank for d in arguments["dims"]]
            return lambda _, x: b.call("transpose", x, perm=[perm.index(d) for d in range(x.rank)])
        keeps_order = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "alias")
        if name in (*keeps_order, "to", "contiguous", "type_as", "view_as"):
            return lambda old, x: b.reshape(x, old.shape)
        return None

    def _decompose(self, op: Any, given: Any, examples: Any) -> Cell | None:
        if self._depth >= _MOST_NESTED:
            return None
        types = tree_map_only(torch.Tensor, lambda x: (x.shape, x.stride(), x.dtype), examples)
        key = f"{op} {types}"
        if key not in self._decomposed:
            self._decomposed[key] = self._trace(op, examples)
        if not self._decomposed[key]:
            return None
        module, is_list = self._decomposed[key]
        self._depth += 1
        try:
            outputs = self.run(module, [x for x in tree_leaves(given) if isinstance(x, Cell)])
        finally:
            self._depth -= 1
        return Cell([x and x.read() for x in outputs]) if is_list else outputs[0]

    def _trace(self, op: Any, examples: Any) -> tuple[Any, bool] | None:
        function, is_list = self._functions.get(op, op.decompose), []

        def call(*tensors: Any) -> Any:
            given = iter(tensors)
            args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), examples)
            results = function(*args, **kwargs)
            if results is NotImplemented:
                raise NotImplementedError
            is_list.append(isinstance(results, list | tuple))
            return tuple(results) if is_list[0] else results

        with FakeTensorMode(allow_non_fake_inputs=True):
            tensors = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                for x in tree_leaves(examples)
                if torch.is_tensor(x)
            ]
        try:
            module = make_fx(call, tracing_mode="fake")(*tensors)
        except Exception:  # Whatever a decomposition raises, the op can still run whole.
            return None
        # The prims have no gradients, so the op itself is better run whole than they are.
        parts = {x.target for x in module.graph.nodes} - {
            torch.ops.prims.convert_element_type.default
        }
        is_stuck = op in parts or any(getattr(x, "namespace", "") == "prims" for x in parts)
        return None if is_stuck else (module, is_list[0])

    def _through_pytorch(self, op: Any, arguments: dict[str, Any], result: Any) -> Any:
        is_list = isinstance(result, list | tuple)
        types = [None if x is None else type_of(x) for x in (result if is_list else [result])]
        listed = mapped(list(arguments.values()), stored)
        draws = torch.Tag.nondeterministic_seeded in op.tags
        try:
            values = fallback.call(self._b, "torch", str(op), listed, types, draws)
        except (TypeError, ValueError) as error:
            raise Refusal(str(error)) from None
        return values if is_list else values[0]
