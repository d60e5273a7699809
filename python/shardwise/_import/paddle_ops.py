"""PIR's ops as ours. The op table gives the names, and this file fits the arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _core
from .._interop.common import dtype_name
from .attention import attention
from .builder import Builder
from .constants import compact
from .values import Value

# Our names for attributes that PIR calls otherwise.
_RENAMED = {"keepdims": "keepdim", "transpose_x": "trans_x", "transpose_y": "trans_y"}
_RENAMED |= {"t_min": "min", "t_max": "max"}


def known(x: Any) -> Any:
    """The numbers that a constant holds, as a list or alone. PIR passes attributes so."""
    if isinstance(x, list):
        return [np.ravel(known(each))[0].item() for each in x]
    if not isinstance(x, Value):
        return x
    if (array := compact(x)) is None:
        raise ValueError("an attribute depends on an input")
    return np.broadcast_to(array, x.shape).astype("float64" if x.is_float else "int64").tolist()


class Call:
    """One call. Its operands and attributes are attributes, by PIR's names."""

    def __init__(self, b: Builder, op: str, arguments: dict[str, Any], kind: str) -> None:
        self.b, self.op, self.arguments, self.kind = b, op, arguments, kind
        self.listed = list(arguments.values())
        self.x = self.listed[0]

    def __getattr__(self, name: str) -> Any:
        return self.arguments.get(name)

    def ints(self, name: str) -> list[int]:
        return [int(n) for n in np.ravel(known(self.arguments[name]))]

    def number(self, name: str) -> Any:
        return np.ravel(known(self.arguments[name]))[0].item()

    def ours(self, *inputs: Any, **attrs: Any) -> Value:
        return self.b.call(self.op, *inputs, **attrs)


Adapter = Callable[[Call], Any]


def _alike(c: Call) -> Value:
    """For an op whose operands come in our order, and whose attributes have our names."""
    names, _, defined = _core.signature(c.op)
    inputs = [x for x in c.listed[: len(names)] if x is None or isinstance(x, Value)]
    attrs = {}
    for name, value in list(c.arguments.items())[len(inputs) :]:
        name = _RENAMED.get(name, name)
        if name in (each[0] for each in defined):
            is_list = name in ("axis", "shifts") and c.op in ("roll", "squeeze", "unsqueeze")
            attrs[name] = value
            if isinstance(value, Value | list) and name != "perm":
                numbers = np.ravel(known(value)).tolist()
                attrs[name] = numbers if is_list or len(numbers) != 1 else numbers[0]
        elif value is not None and name not in ("dtype", "place", "sorted"):
            raise ValueError(f"we have no attribute {name}")
    while inputs[-1] is None:
        inputs.pop()
    return c.ours(*inputs, **attrs)


def _reduction(c: Call) -> Value:
    x = c.x if c.op in ("any", "all", "argmax", "argmin") else c.b.cast(c.x, c.kind)
    axis = None if c.flatten or c.reduce_all or c.axis is None else c.ints("axis")
    return c.ours(x, axis=axis, keepdim=bool(c.keepdim or c.keepdims or c.keep_dim))


def _reshape(c: Call) -> Value:
    shape = [size or c.x.shape[d] for d, size in enumerate(c.ints("shape"))]
    rest = c.x.size // max(-math.prod(shape), 1)
    return c.b.reshape(c.x, [rest if size == -1 else size for size in shape])


def _resized(c: Call) -> Value:
    """squeeze and unsqueeze."""
    shape, axes = list(c.x.shape), c.ints("axis")
    if c.op == "squeeze":
        dims = {axis % c.x.rank for axis in axes} or range(c.x.rank)
        return c.b.reshape(c.x, [n for d, n in enumerate(shape) if n != 1 or d not in dims])
    for axis in axes:
        shape.insert(axis % (len(shape) + 1), 1)
    return c.b.reshape(c.x, shape)


def _flatten(c: Call) -> Value:
    shape = c.x.shape or (1,)
    first, last = c.start_axis % len(shape), c.stop_axis % len(shape) + 1
    return c.b.reshape(c.x, [*shape[:first], math.prod(shape[first:last]), *shape[last:]])


def _expand(c: Call, shape: list[int]) -> Value:
    own = (1,) * (len(shape) - c.x.rank) + c.x.shape
    return c.b.broadcast(
        c.x, [old if new == -1 else new for old, new in zip(own, shape, strict=True)]
    )


def _bounds(c: Call, steps: str) -> list[tuple[int, int, int, int]]:
    strides = c.ints(steps) if steps in c.arguments else [1] * len(c.axes)
    return list(zip(c.axes, c.ints("starts"), c.ints("ends"), strides, strict=True))


def _slice(c: Call) -> Value:
    x, start = c.x, c.starts[0] if isinstance(c.starts, list) else c.starts
    if len(c.axes) == 1 and c.decrease_axis and not start.is_constant:
        return c.b.index(x, [*[None] * c.axes[0], c.b.reshape(start, [])])
    for bounds in _bounds(c, "strides"):
        x = c.b.slice(x, *bounds)
    return c.b.reshape(x, [n for d, n in enumerate(x.shape) if d not in (c.decrease_axis or ())])


def _set_value(c: Call) -> Value:
    if c.none_axes:
        raise ValueError("its index adds dims")
    bounds, nested = _bounds(c, "steps"), [c.x]
    for each in bounds:
        nested.append(c.b.slice(nested[-1], *each))
    shape, values = nested.pop().shape, c.values
    if not isinstance(values, Value):
        values = c.b.constant(np.reshape(values, c.shape if len(values) > 1 else []), c.kind)
    kept = [n for d, n in enumerate(shape) if d not in c.decrease_axes]
    piece = c.b.reshape(c.b.broadcast(c.b.cast(values, c.kind), kept), shape)
    for whole, each in zip(reversed(nested), reversed(bounds), strict=True):
        piece = c.b.with_slice(whole, piece, *each)
    return piece


def _split(c: Call) -> list[list[Value]]:
    axis = c.number("axis")
    size = c.x.shape[axis]
    sizes = [size // c.num] * c.num if c.num else c.ints("sections")
    return [c.b.split(c.x, axis, [size - sum(sizes) - 1 if n == -1 else n for n in sizes])]


def _scale(c: Call) -> Value:
    factor = c.number("scale") if c.scale.is_constant else c.b.reshape(c.scale, [])
    if c.scale.is_constant and c.x.is_float:
        return c.ours(c.x, scale=factor, bias=c.bias * (1 if c.bias_after_scale else factor))
    x = c.x if c.bias_after_scale else c.b.arithmetic("add", c.x, c.bias, c.kind)
    if not isinstance(factor, Value) and not c.x.is_float and factor != int(factor):
        raise ValueError("it scales integers by a fraction")
    x = c.b.arithmetic("multiply", x, factor, c.kind)
    return c.b.arithmetic("add", x, c.bias, c.kind) if c.bias_after_scale and c.bias else x


def _embedding(c: Call) -> Value:
    if c.padding_idx == -1:
        return c.b.embedding(c.x, c.weight, None)
    # Paddle gives zeros for the padding id.
    is_padding = c.b.arithmetic("equal", c.x, c.padding_idx, c.x.dtype)
    rows = c.b.embedding(c.x, c.weight, c.padding_idx)
    return c.b.call("where", c.b.reshape(is_padding, (*c.x.shape, 1)), c.b.cast(0, c.kind), rows)


def _cross_entropy(c: Call) -> list[Value]:
    if c.soft_label or not c.use_softmax or c.axis % c.x.rank != c.x.rank - 1:
        raise ValueError("its labels are soft, or its classes are not last")
    labels = c.b.reshape(c.label, c.x.shape[:-1])
    loss = c.ours(c.x, labels, reduction="none", ignore_index=c.ignore_index)
    return [c.b.call("softmax", c.x, axis=-1), c.b.reshape(loss, (*labels.shape, 1))]


def _convolution(c: Call) -> Value:
    padding = c.paddings if c.padding_algorithm == "EXPLICIT" else c.padding_algorithm
    attrs = {"stride": c.strides, "dilation": c.dilations, "groups": c.groups}
    if c.op == "conv2d_transpose":
        sizes = (
            c.output_size if c.output_size is None or c.output_size == [] else c.ints("output_size")
        )
        attrs |= {"output_padding": c.output_padding or 0, "output_size": sizes or None}
    return c.ours(c.x, c.filter, padding=padding, data_format=c.data_format, **attrs)


def _attention(c: Call) -> Value:
    if c.causal and c.q.shape[1] != c.k.shape[1]:
        raise ValueError("its queries are not its keys")
    p = 0 if c.is_test else c.dropout
    return attention(c.b, c.q, c.k, c.v, c.attn_mask, c.causal, dropout_p=p)


def _gather_nd(c: Call) -> Value:
    index = c.index
    parts = (
        index.inputs if index.op == "stack" and index.attrs["axis"] in (-1, index.rank - 1) else ()
    )
    return c.b.index(c.x, parts or [c.b.select(index, -1, i) for i in range(index.shape[-1])])


def _scans(c: Call) -> Value:
    if c.exclusive or c.reverse:
        raise ValueError("it is exclusive or reversed")
    return c.ours(c.x, axis=None if c.flatten else c.number("axis"), dtype=c.x.dtype)


def _running_extreme(c: Call) -> list[Value]:
    return c.b.results(c.ours(c.x, axis=c.axis, dtype=dtype_name(c.dtype)))


def _roi_align(c: Call) -> Value:
    if not c.boxes_num:
        raise ValueError("it has no count of boxes")
    attrs = {name: c.arguments[name] for name in ("spatial_scale", "sampling_ratio", "aligned")}
    size = [c.pooled_height, c.pooled_width]
    return c.ours(c.x, c.b.detach(c.boxes), c.boxes_num, output_size=size, **attrs)


def _mish(c: Call) -> Value:
    if c.arguments["lambda"] < 20:
        raise ValueError("its softplus turns linear early")
    return c.ours(c.x)


def _same_shapes(c: Call) -> list[list[Value]]:
    shape = np.broadcast_shapes(*(x.shape for x in c.x))
    return [[c.b.broadcast(x, shape) for x in c.x]]


def _unbind(c: Call) -> list[list[Value]]:
    pieces = c.b.split(c.x, c.axis, [1] * c.x.shape[c.axis])
    return [[c.b.reshape(x, np.delete(x.shape, c.axis).tolist()) for x in pieces]]


def _filled(c: Call, shape: Any) -> Value:
    value = c.b.reshape(c.value, []) if isinstance(c.value, Value) else c.value
    if isinstance(value, Value) and not value.is_constant:
        return c.b.broadcast(c.b.cast(value, c.kind), shape)
    return c.b.full(shape, known(value), c.kind)


def _sorted(c: Call) -> list[Value]:
    order = c.ours(c.x, axis=c.axis, descending=c.descending)
    return [c.b.call("take_along_axis", c.x, order, axis=c.axis), order]


def _rms_norm(c: Call) -> Value:
    if c.residual or c.bias or c.norm_bias or (c.quant_scale or 0) > 0:
        raise ValueError("it does more than the norm")
    first = c.begin_norm_axis if c.normalized_shape is None else -len(c.normalized_shape)
    return c.ours(c.x, c.scale or c.norm_weight, epsilon=c.epsilon, begin_norm_axis=first)


def _batch_norm(c: Call) -> list[Value]:
    """With the running statistics as it leaves them."""
    is_given = c.use_global_stats or (c.is_test and not c.trainable_statistics)
    attrs = {"momentum": c.momentum, "epsilon": c.epsilon, "data_format": c.data_format}
    out = c.ours(c.x, c.mean, c.variance, c.scale, c.bias, training=not is_given, **attrs)
    return [out, c.mean, c.variance] if is_given else [out, *map(c.b.detach, c.b.results(out)[1:3])]


def _each(names: str, adapter: Adapter) -> dict[str, Adapter]:
    return dict.fromkeys(names.split(), adapter)


# By our op's name.
_OURS: dict[str, Adapter] = {
    **_each(
        "all any argmax argmin frobenius_norm logsumexp max mean min nansum prod sum", _reduction
    ),
    **_each("squeeze unsqueeze", _resized),
    **_each("conv2d conv3d conv2d_transpose", _convolution),
    **_each("cummax cummin", _running_extreme),
    "add_n": lambda c: c.ours(*c.x),
    "batch_norm": _batch_norm,
    "group_norm": lambda c: c.ours(
        c.x, c.scale, c.bias, num_groups=c.groups, epsilon=c.epsilon, data_format=c.data_format
    ),
    "instance_norm": lambda c: c.ours(c.x, c.scale, c.bias, epsilon=c.epsilon),
    "arange": lambda c: c.ours(**{n: c.number(n) for n in ("start", "end", "step")}, dtype=c.kind),
    "argsort": _sorted,
    "assign_value": lambda c: c.b.constant(np.reshape(c.values, c.shape), c.kind),
    "attention": _attention,
    "broadcast_to": lambda c: _expand(c, c.ints("shape")),
    "cast": lambda c: c.b.cast(c.x, c.kind),
    "concat": lambda c: c.b.concat(c.x, c.number("axis")),
    "cross_entropy": _cross_entropy,
    "cumsum": _scans,
    "dropout": lambda c: c.b.dropout(
        c.x, c.number("p"), not c.is_test, mode=c.mode.replace("downgrade", "downscale")
    ),
    "einsum": lambda c: c.ours(*c.x, equation=c.equation),
    "embedding": _embedding,
    "full": lambda c: _filled(c, c.shape),
    "index_put": lambda c: c.ours(c.x, c.value, *c.indices, accumulate=c.accumulate),
    "layer_norm": lambda c: c.b.results(_alike(c)),
    "mish": _mish,
    "pad": lambda c: c.ours(c.x, pad=c.paddings, value=c.number("pad_value")),
    "reshape": _reshape,
    "rms_norm": _rms_norm,
    "roi_align": _roi_align,
    "scale": _scale,
    "slice": _slice,
    "split": _split,
    "stack": lambda c: c.ours(*c.x, axis=c.axis),
    "take_along_axis": lambda c: c.ours(c.x, c.indices, axis=c.axis, broadcast=False),
    "tile": lambda c: c.b.tile(c.x, c.ints("repeat_times")),
    "topk": lambda c: c.b.results(_alike(c)),
}

# By PIR's name, for what is a few of our ops.
_OTHERS: dict[str, Adapter] = {
    **_each("assign memcpy", lambda c: c.x),
    **_each("shape shape64", lambda c: c.b.constant(c.x.shape, c.kind)),
    **_each("set_value set_value_with_tensor", _set_value),
    "broadcast_tensors": _same_shapes,
    "depthwise_conv2d_transpose": lambda c: _convolution(
        Call(c.b, "conv2d_transpose", c.arguments, c.kind)
    ),
    "expand_as": lambda c: _expand(c, list(c.y.shape) if c.y else c.ints("target_shape")),
    "flatten": _flatten,
    "full_int_array": lambda c: c.b.constant(c.value, c.kind),
    "full_like": lambda c: _filled(c, c.x.shape),
    "full_with_tensor": lambda c: _filled(c, c.ints("shape")),
    "gather_nd": _gather_nd,
    "linspace": lambda c: c.b.constant(
        np.linspace(c.number("start"), c.number("stop"), c.number("number")), c.kind
    ),
    "masked_fill": lambda c: c.b.call("where", c.mask, c.b.cast(c.value, c.kind), c.x),
    "numel": lambda c: c.b.full([], c.x.size, c.kind),
    "repeat_interleave": lambda c: c.b.repeat_each(c.x, c.repeats, c.axis),
    "share_data": lambda c: c.x,
    **_each("unbind unstack", _unbind),
}


@functools.cache
def _table() -> dict[str, str]:
    named = {op: _core.own_name(op) for op in _core.ops() if _core.facts(op)[3]}
    return named | {name: op for op in named.values() for name in _core.facts(op)[3]}


def convert(b: Builder, name: str, arguments: dict[str, Any], kind: str) -> list[Any]:
    """The first results. It raises ValueError for a call that we have no ops for."""
    op = _table().get(name, "")
    adapter = _OTHERS.get(name) or _OURS.get(op)
    if not adapter and not op:
        raise ValueError(f"no op stands for {name}")
    made = (adapter or _alike)(Call(b, op, arguments, kind))
    return made if isinstance(made, list) else [made]
