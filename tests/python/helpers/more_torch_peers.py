"""The ops that PyTorch lacks, or has with other settings, written out in it."""

import math

import torch
import torch.nn.functional as F


def p_norm(x, porder=2.0, axis=-1, keepdim=False, asvector=False, epsilon=None):
    dims = None if asvector else axis
    if porder == 0:
        return stepwise(lambda x: (x != 0).to(x.dtype))(x).sum(dims, keepdim)
    return torch.linalg.vector_norm(x, porder, dims, keepdim)


def running(scan):
    return lambda x, axis=None: tuple(scan(x.flatten(), 0) if axis is None else scan(x, axis))


def label_smooth(label, prior_dist=None, epsilon=0.1):
    even = 1 / label.shape[-1]
    return (1 - epsilon) * label + epsilon * (even if prior_dist is None else prior_dist.flatten())


def param_grad_add(x, dout, dweight, dbias):
    x, dout = (t.reshape(-1, t.shape[-1]) for t in (x, dout))
    return (dweight + x.T @ dout).detach(), (dbias + dout.sum(0)).detach()


def c_embedding(weight, x, start_index=0):
    rows = x - start_index
    held = (rows >= 0) & (rows < len(weight))
    return weight[rows.where(held, 0)].where(held[..., None], 0)


def moments(rows):
    return rows.detach().mean(-1), rows.detach().var(-1, correction=0)


def standardized(x, rows, weight, bias, epsilon):
    """`rows` is a view of x. Unlike PyTorch's own, it takes groups of one element."""
    out = ((rows - rows.mean(-1, True)) / (rows.var(-1, False, True) + epsilon).sqrt()).view_as(x)
    return affine(out, weight, bias)


def affine(x, weight, bias):
    along = [-1] + [1] * (x.ndim - 2)
    x = x if weight is None else x * weight.view(along)
    return x if bias is None else x + bias.view(along)


def group_norm(x, weight=None, bias=None, num_groups=None, epsilon=1e-5):
    rows = x.reshape(len(x), num_groups or x.shape[1], -1)
    return standardized(x, rows, weight, bias, epsilon), *moments(rows)


def batch_norm(x, mean, variance, weight=None, bias=None, training=False, momentum=0.9):
    kept = mean.detach(), variance.detach()
    if not training:
        out = (x.movedim(1, -1) - kept[0]) / (kept[1] + 1e-5).sqrt()
        return affine(out.movedim(-1, 1), weight, bias), *kept, *kept
    turned = x.transpose(0, 1).contiguous()
    fresh = moments(turned.flatten(1))
    out = standardized(turned, turned.flatten(1), None, None, 1e-5).transpose(0, 1)
    blended = (momentum * old + (1 - momentum) * new for old, new in zip(kept, fresh, strict=True))
    return affine(out, weight, bias), *blended, *fresh


def multi_label_loss(logits, label, smooth_weight, sum_multi_label_loss=True):
    counted, top = label != -100, logits.detach().amax(-1)
    picked = logits.log_softmax(-1).gather(-1, label.where(counted, 0))
    loss = (-picked * smooth_weight.detach().where(counted, 0)).where(counted, 0)
    total = (logits.detach() - top[..., None]).exp().sum(-1)
    return loss.sum(-1, True) if sum_multi_label_loss else loss, None, top, total


def flash_mask(ranges, heads, queries, causal):
    """Which keys each query sees, of [batch, heads, queries, keys]."""
    ends = ranges.repeat_interleave(heads // ranges.shape[1], 1)[:, :, None].unbind(-1)
    row = torch.arange(queries)[:, None]
    if len(ends) == (1 if causal else 2):
        return (row < ends[0]) & (causal or row >= ends[-1])
    pairs = zip(ends[::2], ends[1::2], strict=True)
    return ~sum((row >= start) & (row < end) for start, end in pairs).bool()


def roi_align(x, boxes, boxes_num, output_size, spatial_scale=1.0, sampling_ratio=-1, aligned=True):
    def weights(start, end, pixels):
        """[bins, pixels]"""
        side = (end - start) * spatial_scale
        width = (side if aligned else max(side, 1)) / output_size
        count = sampling_ratio if sampling_ratio > 0 else max(math.ceil(width), 0)
        steps = (torch.arange(output_size * count, dtype=x.dtype) + 0.5) / max(count, 1)
        at = start * spatial_scale - aligned / 2 + steps * width
        near = (1 - (at.clamp(0, pixels - 1)[:, None] - torch.arange(pixels)).abs()).relu()
        seen = near * ((at >= -1) & (at <= pixels))[:, None]
        return seen.view(output_size, count, pixels).sum(1) / max(count, 1)

    images = torch.repeat_interleave(boxes_num.long())
    return torch.stack(
        [
            weights(y1, y2, x.shape[2]) @ x[n] @ weights(x1, x2, x.shape[3]).T
            for n, (x1, y1, x2, y2) in zip(images, boxes.tolist(), strict=True)
        ]
    )


@torch.no_grad()
def adam(param, grad, rate, first, second, peak, pow1, pow2, *, decay=0.0, beta1=0.9, beta2=0.999):
    first, second = first.lerp(grad, 1 - beta1), second.lerp(grad * grad, 1 - beta2)
    peak = None if peak is None else peak.maximum(second)
    size = ((second if peak is None else peak) / (1 - pow2)).sqrt() + 1e-8
    param = param * (1 - rate * decay) - rate * first / (1 - pow1) / size
    return param, first, second, peak, pow1 * beta1, pow2 * beta2, None


@torch.no_grad()
def update_loss_scaling(found, scale, good, bad, *x, incr_every_n_steps=2000):
    grows = ~found & (good + 1 == incr_every_n_steps)
    shrinks = found & (bad == 0)
    scale = torch.where(shrinks, (scale / 2).clamp(min=1), scale * (1 + grows))
    counts = (good + 1) * ~(found | grows), (bad + 1) * (found & ~shrinks)
    return scale, *counts, *(each.where(~found.view([]), 0) for each in x)


@torch.no_grad()
def unscale(scale, *x):
    found = any(not each.isfinite().all() for each in x)
    return torch.tensor([found]), *(each / scale.view([]) for each in x)


def stepwise(function):
    """Its gradient is zero."""
    return lambda *x, **attrs: (
        function(*(t.detach() for t in x), **attrs)
        + sum(t.where(torch.tensor(False), 0) for t in x)
    )


PEERS = {
    "add_n": lambda *x: sum(x),
    "assign": torch.clone,
    "div_scale": lambda x, scale=1.0: x / scale,
    "label_smooth": label_smooth,
    "trunc_divide": lambda x, y: x.div(y, rounding_mode="trunc"),
    "heaviside": lambda x, y: torch.where(x == 0, y, stepwise(lambda x: (x > 0).to(x.dtype))(x)),
    "sign": stepwise(lambda x: x.sign().where(x == x, x)),
    "round": torch.round,
    # PyTorch's own slope has only ten digits.
    "digamma": lambda x: (at := x.detach()).digamma() + torch.special.zeta(2, at) * (x - at),
    "celu": torch.celu,
    "elu": F.elu,
    "selu": F.selu,
    "hardsigmoid": lambda x: F.hardtanh(x * 0.1666667 + 0.5, 0, 1),
    "softsign": F.softsign,
    "tanh_shrink": F.tanhshrink,
    "stanh": lambda x: 1.7159 * torch.tanh(0.67 * x),
    "thresholded_relu": lambda x: F.threshold(x, 1, 0),
    "linear_v2": lambda x, weight, bias=None: F.linear(x, weight.T, bias),
    "fused_linear_param_grad_add": param_grad_add,
    "conv3d": F.conv3d,
    "conv2d_transpose": F.conv_transpose2d,
    "p_norm": p_norm,
    "frobenius_norm": lambda x, axis=None, keepdim=False: p_norm(x, 2, axis, keepdim),
    "squared_l2_norm": lambda x: x.square().sum().view([1]),
    "cummax": running(torch.cummax),
    "cummin": running(torch.cummin),
    "expand_as": torch.Tensor.expand_as,
    "flatten": lambda x, start_axis=0, stop_axis=-1: x.flatten(start_axis, stop_axis),
    "unbind": lambda x, axis=0: x.unbind(axis),
    "view_slice": lambda x, begin_idx, end_idx: x[begin_idx:end_idx],
    "tril_triu": lambda x, diagonal=0, lower=False: (x.tril if lower else x.triu)(diagonal),
    "c_embedding": c_embedding,
    "gather_nd": lambda x, index: x[index.unbind(-1)],
    "scatter_nd_add": lambda x, index, updates: x.index_put(index.unbind(-1), updates, True),
    "batch_norm": batch_norm,
    "group_norm": group_norm,
    "instance_norm": group_norm,
    "c_softmax_with_multi_label_cross_entropy": multi_label_loss,
    "roi_align": roi_align,
    "full_like": torch.full_like,
    "empty_like": torch.zeros_like,
    "fill": lambda x, value: stepwise(lambda x: torch.full_like(x, value))(x),
    "numel": lambda x: torch.tensor(x.numel()),
    "sgd": lambda param, rate, grad: ((param - rate * grad).detach(), None),
    "adam": adam,
    "adamw": lambda *x, **attrs: adam(*x, decay=0.01, **attrs),
    "check_finite_and_unscale": unscale,
    "update_loss_scaling": update_loss_scaling,
}
