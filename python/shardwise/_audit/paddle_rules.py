"""Asks the SPMD rules that Paddle registers by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import paddle
from paddle.framework import core

from .._core import DistAttr, TensorSpec, facts, own_name
from .._interop import paddle_objects
from .calls import BINARY, REDUCTIONS, UNARY, Call
from .judge import Inexpressible, Question, Unjudged
from .report import Specs

VERSION = paddle.__version__
# From Python a TensorDistAttr takes no other reduction.
PARTIALS = ("sum",)
AXIS_ORDERS = True


def _convolution(attrs: Mapping[str, Any], dims: int = 2, *between: list[int]) -> list[Any]:
    ones, order = [1] * dims, "NC" + "DHW"[-dims:]
    return [ones, [0] * dims, *between, "EXPLICIT", attrs.get("groups", 1), ones, order]


def _each(ops: str, *attrs: Any) -> dict[str, Callable[[Mapping[str, Any]], list[Any]]]:
    """For rules that take these, of which a text stands for our attribute of that name."""
    return dict.fromkeys(ops.split(), lambda a: [a[x] if isinstance(x, str) else x for x in attrs])


# The rule's attributes from ours, if it has any. It reads them by position, and crashes if one is
# missing.
_ATTRS: dict[str, Callable[[Mapping[str, Any]], list[Any]]] = {
    **dict.fromkeys(
        ("matmul", "fused_gemm_epilogue"),
        lambda a: [a.get("trans_x", False), a.get("trans_y", False)],
    ),
    **_each(" ".join(REDUCTIONS), "axis", False),
    **_each("logsumexp", "axis", False, False),
    **_each("squared_l2_norm", [0, 1], True),
    **_each("squeeze unsqueeze concat stack unbind", "axis"),
    **_each("gather index_select take_along_axis", "axis"),
    **_each("softmax log_softmax", -1),
    **_each("gelu linear_v2", False),
    **_each("argmax argmin argsort", "axis", False, False),
    **_each("cumsum", "axis", False, False, False),
    **_each("cummax cummin", "axis", paddle.int64),
    **_each("topk", "k", 1, True, True),
    **_each("einsum", "equation"),
    **_each("fused_linear_param_grad_add", True, True),
    **_each("label_smooth", 0.1),
    **_each("reshape", "shape"),
    **_each("flatten", "start_axis", "stop_axis"),
    **_each("transpose", "perm"),
    **_each("split", "num_or_sections", "axis"),
    **_each("slice", "axes", "starts", "ends", [1], []),
    **_each("strided_slice", "axes", "starts", "ends", "strides"),
    **_each("tile", "repeat_times"),
    **_each("pad", "pad", 0),
    **_each("roll", "shifts", "axis"),
    **_each("triu tril_triu", 0, False),
    **_each("scatter", True),
    **_each("index_put", "accumulate"),
    **_each("one_hot", "num_classes"),
    **_each("roi_align", 2, 2, 1.0, -1, True),
    **_each("layer_norm", 1e-5, 2),
    **_each("rms_norm instance_norm", 1e-6),
    **_each("embedding", -1, False),
    **_each("c_embedding", 0, -1),
    **_each("cross_entropy", False, True, True, -100, -1),
    **_each("c_softmax_with_multi_label_cross_entropy", -100, True, 0, 1),
    **_each("rope", False, False, 10000.0),
    "p_norm": lambda a: [a["porder"], *a["axis"], 1e-12, False, False],
    "put_along_axis": lambda a: [a["axis"], "assign", True],
    "attention": lambda a: [0.0, a.get("causal", False), False, False],
    "depthwise_conv2d": _convolution,
    "conv3d": lambda a: _convolution(a, 3),
    "conv2d_transpose": lambda a: _convolution(a, 2, [0, 0], [0, 0]),
}
# How many tensors a rule takes, where that is more than we give it.
_ARITY = {"swiglu": 2, "rope": 6, "attention": 5, "label_smooth": 2}
# Where each of our outputs stands among the rule's, if not at the same place.
_OUTPUTS = {
    "cross_entropy": [1],
    "c_softmax_with_multi_label_cross_entropy": [1],
    "argsort": [1],
    # The others are statistics of another shape or kind.
    "batch_norm": [0, 1, 2],
    "instance_norm": [0],
}
_LISTED = ("add_n", "concat", "einsum", "stack")
_REVERSED = ("matmul", *BINARY, *UNARY, *REDUCTIONS, "transpose", "softmax")


def _name(call: Call | Question) -> str:
    op = str(call.op)
    return op if own_name(op) != op or op == "pow" else next(iter(facts(op)[3]), op)


def directions(call: Call) -> list[str]:
    if call.op.endswith("_grad") or not core.contains_spmd_rule(_name(call)):
        return []
    return ["forward", "backward"] if call.op in _REVERSED else ["forward"]


def _theirs(spec: TensorSpec) -> Any:
    try:
        attr = paddle_objects.write_attr(spec, paddle_objects.write_mesh(spec.mesh))
    except ValueError:
        raise Inexpressible from None
    return core.DistTensorSpec(list(spec.shape), attr)


def _ours(attr: Any, spec: TensorSpec | None) -> TensorSpec | None:
    """None where the rule says nothing of this tensor, as of reserve_space."""
    if spec is None or attr.process_mesh is None:
        return None
    try:
        layout: Any = paddle_objects.read(attr, None, None)
        mapping = layout.dims_mapping
        if len(mapping) < len(spec.shape):
            return None
        if not any(mapping[len(spec.shape) :]):  # Paddle's loss keeps a last dim of size 1.
            mapping = mapping[: len(spec.shape)]
        attr = DistAttr(
            layout.mesh, mapping, layout.partial, layout.reduce, split_factor=layout.split_factor
        )
        return paddle_objects.with_shape(attr, spec.shape, spec.dtype)
    except ValueError as error:
        raise Unjudged(str(error)) from None


def _flat(attrs: list[Any]) -> list[Any]:
    return [one for each in attrs for one in (each if isinstance(each, list) else [each])]


def ask(question: Question) -> tuple[Specs, Specs]:
    op = question.op
    assert isinstance(op, str)
    rule = core.get_phi_spmd_rule(_name(question))
    tensors: list[Any] = [_theirs(spec) for spec in question.inputs if spec]
    tensors += [core.DistTensorSpec()] * (_ARITY.get(op, 0) - len(tensors))
    if op in _LISTED:
        tensors = [tensors]
    if op == "index_put":
        tensors = [tensors[0], tensors[2:], tensors[1]]
    attrs = _ATTRS[op](question.attrs) if op in _ATTRS else []
    if op == "expand_as":
        attrs = [tensors[1].shape]
    if question.direction == "forward":
        needed, made = rule.infer_forward(*tensors, *attrs)
    elif any(len(axes) > 1 for spec in question.outputs if spec for axes in spec.dims_mapping):
        raise Inexpressible  # The reverse rules are older than co-shards.
    else:
        results = [_theirs(spec) for spec in question.outputs if spec]
        needed, made = rule.infer_backward(*tensors, *results, *attrs)
    if op == "index_put":
        needed = [needed[0], needed[2], needed[1]]
    made = _flat(made)
    inputs = list(map(_ours, _flat(needed), question.inputs))
    if sum(map(bool, inputs)) < sum(map(bool, question.inputs)):
        raise Unjudged("the rule gives no layout for an input")
    outputs = list(
        map(_ours, [made[i] for i in _OUTPUTS.get(op, range(len(made)))], question.outputs)
    )
    if not any(outputs):
        raise Unjudged("the rule gives no layout for an output")
    first, last = inputs[0], inputs[-1]
    if op == "embedding" and last and last.dims_mapping[0]:
        raise Unjudged("with the table's rows split, Paddle runs a masked lookup")
    if op == "c_embedding" and first and first.dims_mapping[0]:
        raise Unjudged("with the table's rows split, each rank gets a start_index of its own")
    if op == "moe_combine" and first and first.dims_mapping[0]:
        raise Unjudged("with the rows split, Paddle takes scatter_index as each rank's own")
    if op.endswith("cross_entropy") and first and first.dims_mapping[-1]:
        raise Unjudged("with the classes split, Paddle runs a kernel that communicates")
    cutting = {axis for spec in inputs if spec for axes in spec.dims_mapping for axis in axes}
    for spec in filter(None, outputs):
        for size, axes in zip(spec.shape, spec.dims_mapping, strict=True):
            if size == 1 and not cutting.issuperset(axes):
                raise Unjudged("a dim of size 1 is called split, and may be meant as broadcast")
    return inputs, outputs
