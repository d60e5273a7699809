"""Asks DTensor's sharding propagator, under a process group that never communicates."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema
from torch.testing._internal.distributed.fake_pg import FakeStore

from .._core import Mesh, TensorSpec, facts, own_name
from .._interop import torch_objects
from .calls import REDUCTIONS, Call
from .judge import Inexpressible, Question, Unjudged
from .report import Specs

VERSION = str(torch.__version__)
PARTIALS = ("sum", "avg", "max")
AXIS_ORDERS = False

aten = torch.ops.aten
_PROPAGATOR = DTensor._op_dispatcher.sharding_propagator
_MAX_RANKS = 4096


def _overload(op: str, index: int = 0) -> Any:
    """From the op's entry."""
    return functools.reduce(getattr, facts(op)[2][index].split("."), aten)


def _reduction(op: Any, x: Any, axis: list[int]) -> tuple[Any, ...]:
    listed = "List" in str(op._schema.arguments[1].type)
    return op, x, axis if listed else axis[0]


def _with_rule(op: str) -> Any:
    """The first of the entry's ATen ops that DTensor has a rule for, or None."""
    tables = [_PROPAGATOR.op_strategy_funcs, _PROPAGATOR.op_single_dim_strategy_funcs]
    tables.append(_PROPAGATOR.op_to_rules)
    overloads = (_overload(op, i) for i in range(len(facts(op)[2])))
    return next((each for each in overloads if any(each in table for table in tables)), None)


def _in_order(op: Any, *tensors: Any, **attrs: Any) -> tuple[Any, ...]:
    return op, *tensors, *attrs.values()


def _convolution(transposed: bool) -> Callable[..., Any]:
    def call(_: Any, x: Any, weight: Any) -> tuple[Any, ...]:
        ones, zeros = [1] * (x.ndim - 2), [0] * (x.ndim - 2)
        return aten.convolution.default, x, weight, None, ones, zeros, ones, transposed, zeros, 1

    return call


def _group_norm(_: Any, x: Any, weight: Any, bias: Any, num_groups: int) -> tuple[Any, ...]:
    sizes = *x.shape[:2], x.shape[2:].numel()
    return aten.native_group_norm.default, x, weight, bias, *sizes, num_groups, 1e-5


def _adam(fused: Any) -> Callable[..., Any]:
    def call(_: Any, param: Any, grad: Any, *state: Any) -> tuple[Any, ...]:
        settings = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.0, "eps": 1e-8}
        flags = {"amsgrad": False, "maximize": False}
        return fused, [param], [grad], [state[1]], [state[2]], [], [], settings | flags

    return call


# These reach a rule of DTensor's as another ATen op than their entry names, if it names any.
_RENAMED: dict[str, Callable[..., Any]] = {
    "square": lambda _, x: (aten.pow.Tensor_Scalar, x, 2),
    "scale": lambda _, x, scale: (_overload("multiply"), x, scale),
    "elementwise_pow": lambda _, x, y: (aten.pow.Tensor_Tensor, x, y),
    "trunc_divide": lambda _, x, y: (aten.div.Tensor_mode, x, y, {"rounding_mode": "trunc"}),
    "floor_divide": lambda _, x, y: (aten.div.Tensor_mode, x, y, {"rounding_mode": "floor"}),
    "dropout": lambda _, x, p: (aten.native_dropout.default, x, p, True),
    "frobenius_norm": lambda _, x, axis: (aten.linalg_vector_norm.default, x, 2, axis),
    "argsort": lambda _, x, axis: (aten.sort.default, x, axis),
    "gather": lambda _, x, index, axis: (aten.index_select.default, x, axis, index),
    "conv3d": _convolution(transposed=False),
    "conv2d_transpose": _convolution(transposed=True),
    "group_norm": _group_norm,
    "batch_norm": lambda _, x, mean, variance, weight, bias, training: (
        aten.native_batch_norm.default,
        *(x, weight, bias, mean, variance, training, 0.1, 1e-5),
    ),
    "adam": _adam(aten._fused_adam_.default),
    "adamw": _adam(aten._fused_adamw_.default),
    "relu_grad": lambda _, x, g: (aten.threshold_backward.default, g, x, 0),
    "gelu_grad": lambda _, x, g: (aten.gelu_backward.default, g, x),
    "silu_grad": lambda _, x, g: (aten.silu_backward.default, g, x),
    "logit_grad": lambda _, x, g: (aten.logit_backward.default, g, x),
    "softmax_grad": lambda _, y, g: (aten._softmax_backward_data.default, g, y, -1, torch.float32),
    "log_softmax_grad": lambda _, y, g: (
        aten._log_softmax_backward_data.default,
        *(g, y, -1, torch.float32),
    ),
    "rms_norm_grad": lambda _, x, w, inv_var, g: (
        aten._fused_rms_norm_backward.default,
        *(g, x, list(w.shape), inv_var, w, [True, True]),
    ),
    "embedding_grad": lambda _, ids, g, table_shape: (
        aten.embedding_dense_backward.default,
        *(g, ids, table_shape[0], -1, False),
    ),
}
# From the entry's first ATen op with a rule, and our inputs and attributes, to the op to ask and
# its arguments. By default those are ours, in order.
_CALLS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(("softmax", "log_softmax"), lambda op, x: (op, x, -1, False)),
    "pow": lambda _, x, y: (aten.pow.Tensor_Scalar, x, y),
    "thresholded_relu": lambda op, x: (op, x, 1, 0),
    "conv2d": _convolution(transposed=False),
    "stack": lambda op, *xs, axis: (op, list(xs), axis),
    "pad": lambda op, x, pad: (op, x, pad[-2:], 0),
    "index_select": lambda op, x, index, axis: (op, x, axis, index),
    "take_along_axis": lambda op, x, index, axis: (op, x, axis, index),
    "put_along_axis": lambda op, x, index, values, axis: (op, x, axis, index, values),
    "index_put": lambda op, x, value, index, accumulate: (op, x, [index], value, accumulate),
    "bernoulli": lambda op, x, p: (op, x),
    "matmul": lambda _, x, y: (_overload("matmul", x.ndim - 2), x, y),
    "fused_gemm_epilogue": lambda op, x, y, bias: (op, bias, x, y),
    "cast": lambda op, x, dtype: (op, x, {"dtype": getattr(torch, dtype)}),
    "reshape": lambda op, x, shape: (op, x, [n or x.shape[d] for d, n in enumerate(shape)]),
    "unsqueeze": lambda op, x, axis: (op, x, *axis),
    "concat": lambda op, *xs, axis: (op, list(xs), axis),
    "split": lambda op, x, axis, num_or_sections: (op, x, x.shape[axis] // num_or_sections, axis),
    "slice": lambda op, x, axes, starts, ends: (op, x, *axes, *starts, *ends),
    "layer_norm": lambda op, x, w, b: (op, x, list(w.shape), w, b, 1e-5),
    "rms_norm": lambda op, x, w: (op, x, list(w.shape), w, 1e-6),
    "embedding": lambda op, ids, table: (op, table, ids),
    "attention": lambda op, q, k, v, causal=False: (op, q, k, v, 0.0, causal),
}


def directions(call: Call) -> list[str]:
    # PyTorch makes several ops of these, each with a rule of its own.
    composite = {"trans_x", "activation", "bias"} & set(call.attrs)
    has_rule = call.op in _RENAMED or (own_name(call.op) == call.op and _with_rule(call.op))
    return ["forward"] if has_rule and not composite else []


@functools.cache
def _mesh(mesh: Mesh) -> Any:
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "fake", rank=0, world_size=_MAX_RANKS, store=FakeStore()
        )
    return torch_objects.write_mesh(mesh)


def _heads_swapped(spec: TensorSpec | None) -> TensorSpec | None:
    """PyTorch's attention has the heads before the positions."""
    if spec is None:
        return None
    order = (0, 2, 1, 3)
    return TensorSpec(
        [spec.shape[d] for d in order],
        spec.mesh,
        [spec.dims_mapping[d] for d in order],
        spec.dtype,
        spec.partial,
        spec.reduce,
        split_factor=spec.split_factor,
        sections=spec.sections,
    )


def _theirs(spec: TensorSpec, keepdim: bool) -> Any:
    try:
        mesh, placements = torch_objects.write(spec, _mesh(spec.mesh))
    except ValueError:
        raise Inexpressible from None
    meta = torch.empty(spec.shape + (1,) * keepdim, device="meta")
    dtype = getattr(torch, spec.dtype)
    return DTensorSpec(mesh, tuple(placements), TensorMeta(meta.shape, meta.stride(), dtype))


def _ours(theirs: Any, spec: TensorSpec | None) -> TensorSpec | None:
    if theirs is None or spec is None:
        return None
    if any(type(placement).__name__ == "_MaskPartial" for placement in theirs.placements):
        raise Unjudged("with the table's rows split, DTensor masks the lookup")
    order = torch_objects.shard_order(theirs)
    try:
        return torch_objects.read_placements(
            spec.shape, spec.mesh, theirs.placements, spec.dtype, order
        )
    except ValueError as error:
        raise Unjudged(str(error)) from None


def ask(question: Question) -> tuple[Specs, Specs]:
    name = str(question.op)

    def turned(specs: Specs) -> Specs:
        return list(map(_heads_swapped, specs)) if name == "attention" else specs

    inputs, outputs = turned(question.inputs), turned(question.outputs)
    tensors = [
        _theirs(spec, keepdim=(name, i) == ("rms_norm_grad", 2))
        for i, spec in enumerate(inputs)
        if spec
    ]
    call = _RENAMED.get(name) or _CALLS.get(name, _in_order)
    op, *args = call(_with_rule(name), *tensors, **question.attrs)
    keywords = args.pop() if isinstance(args[-1], dict) else {}
    info = _PROPAGATOR.op_to_schema_info.get(op)
    info = info or _PROPAGATOR.op_to_schema_info_for_single_dim_strategy.get(op)
    schema = OpSchema(op, tuple(args), keywords, schema_info=info)
    answer = _PROPAGATOR.propagate_op_sharding_non_cached(schema)
    wanted = answer.redistribute_schema if answer.needs_redistribute else schema
    needed = dict(zip(map(id, _flat(schema)), _flat(wanted), strict=True))
    made = answer.output_spec
    made = made if isinstance(made, tuple | list) else [made]
    if name.startswith("adam"):  # It writes in place.
        made = [needed[id(tensors[i])] for i in (0, 3, 4)]
    if name in ("batch_norm", "group_norm", "dropout", "argsort"):
        made = [made[name == "argsort"]]
    given = iter(tensors)
    inputs = [spec and _needed(needed.get(id(next(given))), spec) for spec in inputs]
    _refuse_run_time_help(name, inputs[0])
    return turned(inputs), turned(list(map(_ours, made, outputs)))


def _needed(theirs: Any, spec: TensorSpec) -> TensorSpec:
    """What ATen takes as a plain number is replicated."""
    return _ours(theirs, spec) or TensorSpec(spec.shape, spec.mesh, dtype=spec.dtype)


def _refuse_run_time_help(op: str, x: TensorSpec | None) -> None:
    if x and op.startswith("conv") and x.dims_mapping[-1]:
        raise Unjudged("with the last dim split, DTensor's ranks exchange their edges")
    if x and op in ("argmax", "argmin") and x.dims_mapping[1]:
        raise Unjudged("with the reduced dim split, DTensor gathers the ranks' winners")


def _flat(schema: Any) -> list[Any]:
    leaves = torch.utils._pytree.tree_leaves(schema.args_schema)
    return [leaf for leaf in leaves if isinstance(leaf, DTensorSpec)]
