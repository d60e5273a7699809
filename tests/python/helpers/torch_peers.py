"""Each forward op in PyTorch, and the means to run both sides."""

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import more_torch_peers
import shardwise as sw
from op_table import BINARY, FLOATS, REDUCTIONS, UNARY
from shardwise._core import facts

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def by_aten_name(op):
    return getattr(torch.ops.aten, facts(op)[2][0].partition(".")[0])


def dims_of(x, axis):
    """The dims that `axis` names, in order. None names all."""
    return list(range(x.ndim)) if axis is None else sorted(int(d) % x.ndim for d in np.ravel(axis))


def rows_of(x, axis):
    """`x` with the dims of `axis` joined into a last one."""
    dims = dims_of(x, axis)
    kept = [d for d in range(x.ndim) if d not in dims]
    return x.permute(kept + dims).flatten(len(kept))


def reduction(fold):
    def peer(x, axis=None, keepdim=False):
        out = fold(rows_of(x, axis), -1)
        return (
            out.reshape([1 if d in dims_of(x, axis) else n for d, n in enumerate(x.shape)])
            if keepdim
            else out
        )

    return peer


def matmul(x, y, trans_x=False, trans_y=False):
    return (x.mT if trans_x else x) @ (y.mT if trans_y else y)


def fused_gemm_epilogue(x, y, bias=None, activation="none", **transposes):
    pre = matmul(x, y, **transposes) + (0 if bias is None else bias)
    return ACTIVATIONS[activation](pre), None if activation == "none" else pre.detach()


def swiglu(x, y=None):
    x, y = x.chunk(2, -1) if y is None else (x, y)
    return F.silu(x) * y


def unsqueeze(x, axis):
    for d in sorted(d % (x.ndim + len(axis)) for d in axis):
        x = x.unsqueeze(d)
    return x


def split(x, num_or_sections, axis=0):
    if isinstance(num_or_sections, int):
        return x.tensor_split(num_or_sections, axis)
    rest = x.shape[axis] - sum(num_or_sections) - 1
    return x.split([rest if n == -1 else n for n in num_or_sections], axis)


def window(x, axes, starts, ends, strides=None):
    for axis, *bounds in zip(axes, starts, ends, strides or [1] * len(axes), strict=True):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[slice(*bounds)]).long())
    return x


def kept(shape, rate, seed):
    """Dropout's mask, as docs/ops.md defines it."""
    key, whole = seed, 2**64
    for _ in range(2):
        key = (key + 0x9E3779B97F4A7C15) % whole
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % whole
        key = (key ^ key >> 27) * 0x94D049BB133111EB % whole
        key ^= key >> 31
    key = np.uint64(key | 1)
    x = start = np.arange(np.prod(shape, dtype=int), dtype=np.uint64) * key
    for added in (start, start + key, start):
        x = x * x + added
        x = x >> 32 | x << 32
    return torch.tensor((x * x + start + key) >> 32 >= rate * 2**32).reshape(shape)


def dropout(x, p=0.5, seed=0):
    return torch.where(kept(x.shape, p, seed), x / (1 - p), 0)


def cumsum(x, axis=None):
    return x.flatten().cumsum(0) if axis is None else x.cumsum(axis)


def topk(x, k, axis=-1, largest=True):
    """torch.topk leaves the order of ties open."""
    return tuple(t.narrow(axis, 0, k) for t in x.sort(dim=axis, descending=largest, stable=True))


def put_along_axis(arr, indices, values, axis, reduce="assign", include_self=True):
    values = values.expand(indices.shape)
    if reduce == "assign":
        return arr.scatter(axis, indices, values)
    reduce = {"add": "sum", "mul": "prod"}.get(reduce, reduce)
    return arr.scatter_reduce(axis, indices, values, reduce, include_self=include_self)


def scatter(x, index, updates, overwrite=True):
    if overwrite:
        return x.index_copy(0, index, updates)
    return x.index_fill(0, index, 0).index_add(0, index, updates)


def layer_norm(x, weight=None, bias=None, epsilon=1e-5, begin_norm_axis=-1):
    rows = x.detach().flatten(begin_norm_axis)
    out = F.layer_norm(x, x.shape[begin_norm_axis:], weight, bias, epsilon)
    return out, rows.mean(-1), rows.var(-1, correction=0)


def rms_norm(
    x, weight=None, norm_bias=None, residual=None, bias=None, epsilon=1e-6, begin_norm_axis=-1
):
    added = [term for term in (bias, residual) if term is not None]
    x = sum(added, x)
    out = F.rms_norm(x, x.shape[begin_norm_axis:], weight, epsilon)
    inv_var = (x.detach().flatten(begin_norm_axis).square().mean(-1) + epsilon).rsqrt()
    return out if norm_bias is None else out + norm_bias, inv_var, x if added else None


def cross_entropy(logits, labels, weight=None, reduction="mean", ignore_index=-100, **smoothing):
    weight = None if weight is None else weight.detach()
    rows, flat = logits.reshape(-1, logits.shape[-1]), labels.flatten().long()
    loss = F.cross_entropy(
        rows, flat, weight, reduction=reduction, ignore_index=ignore_index, **smoothing
    )
    top = logits.detach().amax(-1)
    counted = flat[flat != ignore_index]
    total = (torch.ones_like(counted, dtype=top.dtype) if weight is None else weight[counted]).sum()
    return (
        loss.reshape(top.shape) if reduction == "none" else loss,
        top,
        (logits.detach() - top[..., None]).exp().sum(-1),
        total if reduction == "mean" else None,
    )


def rope(x, position_ids=None, theta=10000.0, interleaved=False):
    seq, width = x.shape[1], x.shape[3]
    speeds = theta ** -(torch.arange(0, width, 2, dtype=x.dtype) / width)
    positions = torch.arange(seq) if position_ids is None else position_ids
    angles = positions[..., None, None] * speeds
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    turned = [first * cos - second * sin, second * cos + first * sin]
    return torch.stack(turned, -1).flatten(3) if interleaved else torch.cat(turned, -1)


def experts(x, ids, weights, gate_up, down):
    gate, up = torch.einsum("th,tkfh->tkf", x, gate_up[ids]).chunk(2, -1)
    return torch.einsum("tk,tkf,tkhf->th", weights, F.silu(gate) * up, down[ids])


def moe_gate_dispatch(x, gate_logits, corr_bias=None, *, k, capacity, use_pad=True):
    scores = gate_logits if corr_bias is None else gate_logits + corr_bias
    ids = scores.argsort(stable=True, dim=1, descending=True)[:, :k]
    hot = F.one_hot(ids.T.flatten(), scores.shape[1])
    places, ends = (hot.cumsum(0) * hot).sum(1) - 1, hot.sum(0).cumsum(0)
    firsts = torch.arange(len(ends)) * capacity if use_pad else ends - hot.sum(0)
    kept, rows = places < capacity, firsts[ids.T.flatten()] + places
    y = x.new_zeros(len(ends) * capacity if use_pad else len(rows), x.shape[1])
    y = y.index_add(0, rows[kept], x.repeat(k, 1)[kept])
    weights = gate_logits.gather(1, ids).where(kept.view(k, -1).T, 0)
    return y, weights, (rows * kept).view(k, -1).int(), ends, ids.int()


def attention(
    q,
    k,
    v,
    mask=None,
    causal=False,
    scale=None,
    window=None,
    align_to_last_key=False,
    dropout_p=0,
    seed=0,
):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    ahead = (
        torch.arange(keys) - torch.arange(queries)[:, None] - align_to_last_key * (keys - queries)
    )
    seen = (ahead.abs() < (window or np.inf)) & (ahead <= (0 if causal else np.inf))
    if mask is not None:
        seen = seen & mask if mask.dtype == torch.bool else mask.where(seen, -np.inf)
    values = v
    if dropout_p:  # The result is then the weights themselves.
        values = torch.eye(keys, dtype=v.dtype).expand(*v.shape[:2], keys, keys)
    with sdpa_kernel(SDPBackend.MATH):  # The fused kernel turns a row of NaN into zeros.
        out = F.scaled_dot_product_attention(q, k, values, seen, scale=scale, enable_gqa=True)
    if dropout_p:
        out = dropout(out, dropout_p, seed) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    return out.transpose(1, 2)


def flashmask_attention(q, k, v, ranges=None, causal=False):
    sizes = q.shape[2], q.shape[1]
    mask = None if ranges is None else more_torch_peers.flash_mask(ranges, *sizes, causal)
    return attention(q, k, v, mask, causal, align_to_last_key=True)


# Each takes its op's inputs and attributes, and gives its outputs. Statistics have no gradient.
PEERS = {
    **{op: by_aten_name(op) for op in [*UNARY, *BINARY, "where"] if facts(op)[2]},
    **{op: reduction(by_aten_name(op)) for op in REDUCTIONS if facts(op)[2]},
    "matmul": matmul,
    "fused_gemm_epilogue": fused_gemm_epilogue,
    "einsum": lambda *x, equation: torch.einsum(equation, *x),
    "scale": lambda x, scale=1, bias=0: x * scale + bias,
    "cast": lambda x, dtype: x.to(getattr(torch, dtype), copy=True),
    "gelu": lambda x, approximate=False: ACTIVATIONS["gelu_tanh" if approximate else "gelu"](x),
    "swiglu": swiglu,
    "floor_divide": lambda x, y: x.div(y, rounding_mode="floor"),  # This one has a gradient.
    "pow": lambda x, y: x**y,
    "dropout": dropout,
    "reshape": lambda x, shape: x.reshape([n or x.shape[d] for d, n in enumerate(shape)]),
    "transpose": lambda x, perm: x.permute(perm),
    "squeeze": lambda x, axis=None: x.squeeze(dims_of(x, axis)),
    "unsqueeze": unsqueeze,
    "broadcast_to": lambda x, shape: x.expand(shape),
    "concat": lambda *x, axis=0: torch.cat(x, axis),
    "split": split,
    "slice": window,
    "softmax": lambda x, axis=-1: x.softmax(axis),
    "log_softmax": lambda x, axis=-1: x.log_softmax(axis),
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "embedding": F.embedding,
    "cross_entropy": cross_entropy,
    "rope": rope,
    "moe_gate_dispatch": moe_gate_dispatch,
    "moe_combine": lambda x, weights, rows: (x[rows] * weights[..., None]).sum(1),
    "experts": experts,
    "attention": attention,
    "full": lambda shape, fill_value, dtype: torch.full(
        shape, fill_value, dtype=getattr(torch, dtype)
    ),
    "arange": lambda start, end, step, dtype: torch.arange(
        start, end, step, dtype=getattr(torch, dtype)
    ),
    "assign_value": lambda shape, values, dtype: torch.tensor(
        values, dtype=getattr(torch, dtype)
    ).reshape(shape),
    "stack": lambda *x, axis=0: torch.stack(x, axis),
    "tile": lambda x, repeat_times: x.tile(repeat_times),
    "pad": lambda x, pad, mode="constant", value=None, **_: F.pad(x, pad, mode, value),
    "roll": lambda x, shifts, axis=(): x.roll(shifts, axis),
    "tril": torch.tril,
    "triu": torch.triu,
    "cumsum": cumsum,
    "topk": topk,
    "argsort": lambda x, axis=-1, descending=False: x.argsort(
        dim=axis, descending=descending, stable=True
    ),
    **dict.fromkeys(
        ["gather", "index_select"], lambda x, index, axis=0: x.index_select(axis, index)
    ),
    "take_along_axis": lambda arr, indices, axis: arr.take_along_dim(indices, axis),
    "put_along_axis": put_along_axis,
    "scatter": scatter,
    "index_put": lambda x, value, *indices, accumulate=False: x.index_put(
        indices, value, accumulate
    ),
    "one_hot": lambda x, num_classes: F.one_hot(x, num_classes).float(),
    "conv2d": F.conv2d,
    "flashmask_attention": flashmask_attention,
    "fused_dropout_add": lambda x, y, **attrs: dropout(x, **attrs) + y,
    "bernoulli": lambda x, p, seed=0: (~kept(x.shape, np.ceil(p * 2**24) / 2**24, seed)).to(
        x.dtype
    ),
    **more_torch_peers.PEERS,
}


def call_peer(op, tensors, attrs):
    """The op's outputs as a tuple, with None for an absent one."""
    results = PEERS[op](*tensors, **attrs)
    return results if isinstance(results, tuple) else (results,)


def call_in_float64(op, tensors, attrs):
    """The same, but a cast to any float is one to float64."""
    return call_peer(
        op, tensors, attrs | {"dtype": "float64"} if attrs.get("dtype") in FLOATS else attrs
    )


def tensors_of(arrays):
    return [a if a is None else torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]


def out_grads_for(op, arrays, attrs):
    """A gradient for each output that has one, by the output's place."""
    tensors = tensors_of(arrays)
    rng = np.random.default_rng(1)
    return {
        i: np.asarray(rng.integers(-9, 9, tuple(result.shape)) / 4)
        for i, result in enumerate(call_peer(op, tensors, attrs))
        if result is not None and result.requires_grad
    }


def by_torch(op, arrays, attrs, out_grads):
    """The op's outputs, and the gradients of its inputs."""
    tensors = tensors_of(arrays)
    results = call_peer(op, tensors, attrs)
    if out_grads:
        torch.autograd.backward(
            [results[i] for i in out_grads], [*map(torch.tensor, out_grads.values())]
        )
    values = [result.detach().numpy() for result in results if result is not None]
    return values, [t.grad.numpy() for t in tensors if t is not None and t.grad is not None]


def by_shardwise(plan, arrays, out_grads):
    """The same from a plan and its gradient's, by name."""
    results = sw.run(plan, arrays).outputs
    values = {name: value for name, value in results.items() if value is not None}
    if not out_grads:
        return values, {}
    known = dict(zip(plan.inputs.names, arrays, strict=False)) | values
    for i, grad in out_grads.items():
        known[f"{results.names[i]}_grad"] = known[f"out_grad{i}"] = grad
    gradient = sw.infer_grad(plan)
    saved = {name: known[name] for name, spec in gradient.given.items() if spec is not None}
    grads = sw.run(gradient, saved).outputs
    return values, {name: grad for name, grad in grads.items() if grad is not None}


def some_strategies(op, arrays, attrs, count):
    """Up to `count` plans on a 2x3 mesh, from all over the list."""
    mesh = sw.Mesh([2, 3])
    specs = [a if a is None else sw.TensorSpec(a.shape, mesh, dtype=a.dtype) for a in arrays]
    plans = sw.strategies(op, specs, attrs, mesh=mesh)
    return plans[:: 1 + len(plans) // count]
