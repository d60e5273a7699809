"""ATen's ops as ours. The op table gives the names, and this file fits the arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from .. import _core
from .attention import attention
from .builder import Builder
from .values import Value


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class Call:
    """One call. Its arguments are attributes, by the names of its schema."""

    def __init__(self, b: Builder, op: str, arguments: dict[str, Any], result: Any) -> None:
        self.b, self.op, self.arguments, self.result = b, op, arguments, result
        first = result[0] if isinstance(result, list | tuple) else result
        self.shape, self.kind = list(first.shape), dtype_name(first.dtype)
        self.listed = list(arguments.values())
        self.x = self.listed[0]

    def __getattr__(self, name: str) -> Any:
        return self.arguments.get(name)

    def fit(self, x: Any) -> Any:
        """In the result's dtype."""
        return None if x is None else self.b.cast(x, self.kind)

    def ours(self, *inputs: Any, **attrs: Any) -> Value:
        return self.b.call(self.op, *inputs, **attrs)

    def math(self, op: str, x: Any, y: Any) -> Value:
        return self.b.arithmetic(op, x, y, self.kind)


Adapter = Callable[[Call], Any]


def _common(x: Any, y: Any) -> str:
    """The dtype in which PyTorch compares them."""

    def like(value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        return torch.empty([1] * min(value.rank, 1), dtype=getattr(torch, value.dtype))

    return dtype_name(torch.result_type(like(x), like(y)))


def _pointwise(c: Call) -> Value:
    names, _, attributes = _core.signature(c.op)
    if attributes and c.op != "pow":
        raise ValueError("its settings or its kinks are not ours")
    operands = c.listed[: len(names)]
    if len(operands) == 1:
        return c.ours(c.x if c.op == "logical_not" else c.fit(c.x))
    x, y = operands
    if c.alpha not in (None, 1):
        y = c.math("multiply", y, c.alpha) if isinstance(y, Value) else y * c.alpha
    if c.rounding_mode:
        return c.math(f"{c.rounding_mode}_divide", x, y)
    return c.b.arithmetic(c.op, x, y, _common(x, y) if c.kind == "bool" else c.kind)


def _reduction(c: Call) -> Value:
    if c.dim == [] and c.op in ("any", "all"):
        return c.fit(c.b.cast(c.x, "bool"))  # type: ignore[no-any-return]
    x = c.x if c.op in ("any", "all", "argmax", "argmin") else c.fit(c.x)
    return c.ours(x, axis=c.dim, keepdim=bool(c.keepdim))


def _variance(c: Call) -> list[Value]:
    """With the mean."""
    mean = c.b.call("mean", c.x, axis=c.dim, keepdim=True)
    squares = c.b.call("square", c.b.call("subtract", c.x, mean))
    lost = next(n for n in (c.correction, c.unbiased, 1) if n is not None)
    total = c.b.call("sum", squares, axis=c.dim, keepdim=bool(c.keepdim))
    count = max(c.x.size / max(mean.size, 1) - lost, 0)
    return [c.math("divide", total, count), c.b.reshape(mean, c.shape)]


def _extreme_and_index(c: Call, op: str) -> list[Value]:
    """Only the element that is found gets a gradient."""
    index = c.b.call(op, c.x, axis=c.dim, keepdim=True)
    found = c.b.call("take_along_axis", c.x, index, axis=c.dim)
    return [c.b.reshape(x, c.shape) for x in (found, index)]


def _sort(c: Call) -> list[Value]:
    order = c.b.call("argsort", c.x, axis=c.dim, descending=c.descending)
    return [c.b.call("take_along_axis", c.x, order, axis=c.dim), order]


def _product(c: Call) -> Value:
    if c.mat1:
        product = c.math("multiply", c.b.call("matmul", c.fit(c.mat1), c.fit(c.mat2)), c.alpha)
        return c.math("add", product, c.math("multiply", c.x, c.beta)) if c.beta else product
    return c.b.linear(c.fit(c.x), c.fit(c.weight), c.fit(c.bias), trans_y=True)


def _attention(c: Call) -> Value:
    if isinstance(c.result, tuple | list) or c.query.rank != 4:
        raise ValueError("it gives more than the attention")
    q, k, v = (c.b.swap(c.fit(x), 1, 2) for x in (c.query, c.key, c.value))
    options = {"scale": c.scale, "dropout_p": c.dropout_p}
    return c.b.swap(attention(c.b, q, k, v, c.attn_mask, c.is_causal, **options), 1, 2)


def _convolution(c: Call) -> Value:
    if c.padding == "same":
        raise ValueError("it pads as we do not")
    padding = [0] if c.padding == "valid" else c.padding
    attrs = {"stride": c.stride, "padding": padding, "dilation": c.dilation, "groups": c.groups}
    x, weight = c.fit(c.x), c.fit(c.weight)
    op = "conv3d" if x.rank == 5 else "conv2d"
    if c.transposed or (c.transposed is None and c.output_padding is not None):
        op, attrs["output_padding"] = "conv2d_transpose", c.output_padding
    if weight.rank == x.rank == 3:  # A line is an image of one row.
        x, weight = (c.b.reshape(y, (*y.shape[:2], 1, y.shape[2])) for y in (x, weight))
        attrs |= {
            key: [int("padding" not in key), *attrs[key]] for key in attrs.keys() - {"groups"}
        }
    return c.b.reshape(c.b.call(op, x, weight, c.fit(c.bias), **attrs), c.shape)


def _cross_entropy(c: Call) -> Value:
    logits = c.fit(c.x)
    if logits.rank > 2:
        logits = c.b.call("transpose", logits, perm=[0, *range(2, logits.rank), 1])
    attrs = {"ignore_index": c.ignore_index, "label_smoothing": c.label_smoothing}
    reduction = ("none", "mean", "sum")[c.reduction]
    return c.ours(logits, c.target, c.fit(c.weight), reduction=reduction, **attrs)


def _norm(c: Call) -> Any:
    x, attrs = c.fit(c.x), {"epsilon": c.eps}
    if c.eps is None:
        attrs["epsilon"] = torch.finfo(torch.float64 if c.kind == "float64" else torch.float32).eps
    if len(c.normalized_shape) > 1:
        attrs["begin_norm_axis"] = -len(c.normalized_shape)
    out = c.ours(x, *(c.fit(x) for x in (c.weight, c.bias)), **attrs)
    if isinstance(c.result, tuple | list):
        raise ValueError("its statistics are not ours")
    return out


def _transpose(c: Call) -> Value:
    if c.dims is not None:
        return c.ours(c.x, perm=c.dims)
    return c.b.swap(c.x, c.dim0 or 0, 1 if c.dim1 is None else c.dim1) if c.x.rank > 1 else c.x


def _pad(c: Call) -> Value:
    mode = c.mode or "constant"
    return c.ours(c.x, pad=c.pad, mode=mode, value=c.value or 0, pad_from_left_axis=False)


def _gather(c: Call) -> Value:
    is_plain = c.index is not None
    index = c.index if is_plain else c.indices
    return c.ours(c.x, index, axis=c.dim, broadcast=not is_plain)


def _scatter(c: Call) -> Value:
    names = {"sum": "add", "prod": "mul", "multiply": "mul", None: "assign"}
    values = c.src or c.fit(c.value)
    for d in range(values.rank):
        values = c.b.slice(values, d, 0, c.index.shape[d])
    attrs = {"reduce": names.get(c.reduce, c.reduce), "include_self": c.include_self is not False}
    values = c.b.broadcast(values, c.index.shape)
    return c.b.call("put_along_axis", c.x, c.index, values, axis=c.dim, broadcast=False, **attrs)


def _index_put(c: Call) -> Value:
    values, first = c.fit(c.values), c.indices[0]
    if first and first.dtype == "bool" and len(c.indices) == values.size == 1 and not c.accumulate:
        mask = c.b.reshape(first, first.shape + (1,) * (c.x.rank - first.rank))
        return c.b.call("where", mask, c.b.reshape(values, []), c.x)
    if not all(c.indices):
        raise ValueError("it skips a dim")
    return c.b.call("index_put", c.x, values, *c.indices, accumulate=bool(c.accumulate))


def _rows(c: Call, accumulate: bool) -> Value:
    """index_copy and index_add."""
    source = c.math("multiply", c.source, c.alpha) if c.alpha not in (None, 1) else c.source
    x, source = (c.b.swap(x, 0, c.dim) for x in (c.x, source))
    return c.b.swap(c.b.call("index_put", x, source, c.index, accumulate=accumulate), 0, c.dim)


def _clip(c: Call) -> Value:
    x = c.fit(c.x)
    if not isinstance(c.min, Value) and not isinstance(c.max, Value):
        return c.b.call("clip", x, min=c.min, max=c.max)
    return _bounded(c, ("less_than", c.min), ("greater_than", c.max))


def _bounded(c: Call, *bounds: tuple[str, Any]) -> Value:
    """Each bound takes x's place, and its gradient, where the comparison holds."""
    x: Value = c.fit(c.x)
    for op, bound in bounds:
        if bound is not None:
            x = c.b.call("where", c.math(op, x, bound), c.fit(bound), x)
    return x


def _length(c: Call) -> Value:
    if math.isinf(c.ord):  # Ties share the gradient.
        sizes = c.b.call("abs", c.fit(c.x))
        return c.b.call("max" if c.ord > 0 else "min", sizes, axis=c.dim, keepdim=c.keepdim)
    over = {"axis": c.dim or [], "keepdim": c.keepdim}
    return c.b.call("p_norm", c.fit(c.x), porder=c.ord, epsilon=0.0, **over)


def _diff(c: Call) -> Value:
    x = c.b.concat([c.fit(x) for x in (c.prepend, c.x, c.append) if x], c.dim)
    for _ in range(c.n):
        later, earlier = c.b.slice(x, c.dim, 1), c.b.slice(x, c.dim, 0, -1)
        x = c.b.call("not_equal" if c.kind == "bool" else "subtract", later, earlier)
    return x


def _repeat_interleave(c: Call) -> Value:
    if not isinstance(c.repeats, int):
        raise ValueError("its counts are a tensor")
    return c.b.repeat_each(c.x, c.repeats, c.dim)


def _with_row(c: Call) -> Value:
    dim, index = c.dim % c.x.rank, c.index % c.x.shape[c.dim]
    row = c.b.reshape(c.fit(c.src), (*c.x.shape[:dim], 1, *c.x.shape[dim + 1 :]))
    return c.b.with_slice(c.x, row, dim, index, index + 1, 1)


def _reshape(c: Call) -> Value:
    if c.x.dtype != c.kind:
        raise ValueError("it reads the bytes as another dtype")
    return c.b.reshape(c.x, c.shape)


def _filled(c: Call) -> Value:
    number = c.fill_value if c.fill_value is not None else c.value
    return c.b.broadcast(c.fit(number), c.shape) if isinstance(number, Value) else _full(number)(c)


def _full(number: Any) -> Adapter:
    return lambda c: c.b.full(c.shape, number, c.kind)


def _spread(c: Call) -> Value:
    return c.b.broadcast(c.fit(c.x), c.shape)


def _each(names: str, adapter: Adapter) -> dict[str, Adapter]:
    return dict.fromkeys(names.split(), adapter)


# By our op's name, for the overloads that its entry lists and for others of the same names.
_OURS: dict[str, Adapter] = {
    **_each("all any argmax argmin logsumexp max mean min nansum prod sum", _reduction),
    **_each("reshape squeeze unsqueeze", _reshape),
    **_each("broadcast_to cast", _spread),
    **_each("layer_norm rms_norm", _norm),
    **_each("softmax log_softmax", lambda c: c.ours(c.fit(c.x), axis=c.dim)),
    "cumsum": lambda c: c.ours(x := c.fit(c.x), axis=c.dim, dtype=x.dtype),
    **_each("tril triu", lambda c: c.ours(c.x, diagonal=c.diagonal)),
    **_each("conv2d conv3d conv2d_transpose", _convolution),
    **_each("cummax cummin", lambda c: c.b.results(c.b.make(c.op, c.x, axis=c.dim))),
    "arange": lambda c: c.ours(start=c.start or 0, end=c.end, step=c.step or 1, dtype=c.kind),
    "argsort": lambda c: _sort(c)[1],
    "attention": _attention,
    "clip": _clip,
    "concat": lambda c: c.b.concat([c.fit(x) for x in c.x], c.dim),
    "group_norm": lambda c: c.ours(
        *map(c.fit, (c.x, c.weight, c.bias)), num_groups=c.num_groups, epsilon=c.eps
    ),
    "round": lambda c: c.ours(c.x, decimals=c.decimals or 0),
    "cross_entropy": _cross_entropy,
    "dropout": lambda c: c.b.dropout(c.x, c.p, c.train),
    "einsum": lambda c: c.ours(*map(c.fit, c.tensors), equation=c.equation),
    "embedding": lambda c: _embedding(c),
    "full": _filled,
    "fused_gemm_epilogue": _product,
    "gelu": lambda c: c.ours(c.x, approximate=c.approximate == "tanh"),
    "hardsigmoid": lambda c: c.ours(c.x, slope=1 / 6),
    "index_put": _index_put,
    "index_select": lambda c: c.ours(c.x, c.b.reshape(c.index, [c.index.size]), axis=c.dim),
    "matmul": lambda c: c.ours(*map(c.fit, c.listed[:2])),
    "one_hot": lambda c: c.ours(c.x, num_classes=c.shape[-1]),
    "pad": _pad,
    "put_along_axis": _scatter,
    "roll": lambda c: c.ours(c.x, shifts=c.shifts, axis=c.dims or None),
    "scatter": lambda c: _rows(c, accumulate=False),
    "slice": lambda c: c.b.slice(c.x, c.dim, c.start, c.end, c.step),
    "softplus": lambda c: c.ours(c.x, beta=c.beta, threshold=c.threshold),
    "split": lambda c: c.b.split(c.x, c.dim, [piece.shape[c.dim] for piece in c.result]),
    "stack": lambda c: c.ours(*map(c.fit, c.x), axis=c.dim),
    "take_along_axis": _gather,
    "tile": lambda c: c.b.tile(c.x, c.listed[1]),
    "topk": lambda c: c.b.results(c.b.make("topk", c.x, k=c.k, axis=c.dim, largest=c.largest)),
    "transpose": _transpose,
    "where": lambda c: c.ours(c.b.cast(c.x, "bool"), *map(c.fit, c.listed[1:])),
}


def _embedding(c: Call) -> Value:
    if c.scale_grad_by_freq:
        raise ValueError("it scales its gradient")
    return c.b.embedding(c.indices, c.weight, c.padding_idx if c.padding_idx >= 0 else None)


def _logic(kind: str) -> Adapter:
    return lambda c: c.math(f"bitwise_{kind}", *c.listed)


# By ATen's name or overload, for what is a few of our ops.
_OTHERS: dict[str, Adapter] = {
    **_each("flatten unflatten view_as reshape_as view_copy", _reshape),
    **_each("alias clone contiguous lift_fresh lift_fresh_copy type_as expand_as", _spread),
    **_each("broadcast_to convert_element_type", _spread),
    **_each("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided", _full(0)),
    **_each("ones ones_like new_ones", _full(1)),
    **_each("full_like new_full fill", _filled),
    **_each("clamp_min clamp_max clip", _clip),
    **{f"__{kind}__": _logic(kind) for kind in ("and", "or", "xor")},
    "max.dim": lambda c: _extreme_and_index(c, "argmax"),
    "min.dim": lambda c: _extreme_and_index(c, "argmin"),
    "max.other": lambda c: c.math("maximum", *c.listed),
    "min.other": lambda c: c.math("minimum", *c.listed),
    **_each("conv1d conv_transpose1d", _convolution),
    "copy": lambda c: c.b.broadcast(c.fit(c.src), c.shape),
    "detach": lambda c: c.b.detach(c.x),
    "diff": _diff,
    "hardtanh": lambda c: _bounded(c, ("less_equal", c.min_val), ("greater_equal", c.max_val)),
    "linalg_vector_norm": _length,
    "index": lambda c: c.b.index(c.x, c.indices),
    "index_add": lambda c: _rows(c, accumulate=True),
    "masked_fill": lambda c: c.b.call("where", c.mask, c.fit(c.value), c.x),
    "neg": lambda c: c.math("multiply", c.x, -1),
    "repeat_interleave": _repeat_interleave,
    "scalar_tensor": lambda c: c.fit(c.x),
    "scatter_add": lambda c: _scatter(Call(c.b, c.op, c.arguments | {"reduce": "sum"}, c.result)),
    "select": lambda c: c.b.select(c.x, c.dim, c.index),
    "select_scatter": _with_row,
    "slice_scatter": lambda c: c.b.with_slice(c.x, c.fit(c.src), c.dim, c.start, c.end, c.step),
    "sort": _sort,
    "std": lambda c: c.b.root(_variance(c)[0]),
    "var": lambda c: _variance(c)[0],
    "var_mean": _variance,
    "unbind": lambda c: [
        c.b.reshape(x, c.shape) for x in c.b.split(c.x, c.dim, [1] * len(c.result))
    ],
}


@cache
def _table() -> dict[str, str]:
    return {
        name.partition(".")[0]: _core.own_name(op)
        for op in _core.ops()
        for name in _core.facts(op)[2]
    }


def convert(b: Builder, overload: str, arguments: dict[str, Any], result: Any) -> Any:
    """A value, or a list of them. It raises ValueError for a call that we have no ops for."""
    name = overload.partition(".")[0]
    op = _table().get(name, "")
    adapter = _OTHERS.get(overload) or _OTHERS.get(name) or _OURS.get(op)
    if not adapter and not op:
        raise ValueError(f"no op stands for {overload}")
    return (adapter or _pointwise)(Call(b, op, arguments, result))
