"""The ops that Paddle has rules for, and how to call each in Paddle."""

import paddle
import paddle.nn.functional as F
from paddle import _C_ops as C

# Those of its 188 that go by Paddle's names here, and were not among the first 54.
NAMES = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "assign",
    "atan",
    "atanh",
    "bitwise_not",
    "ceil",
    "celu",
    "clip",
    "conj",
    "cos",
    "cosh",
    "digamma",
    "div_scale",
    "elu",
    "erf",
    "erfinv",
    "expm1",
    "floor",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "label_smooth",
    "leaky_relu",
    "lgamma",
    "log10",
    "log1p",
    "log2",
    "logical_not",
    "logit",
    "logsigmoid",
    "mish",
    "pow",
    "reciprocal",
    "relu6",
    "round",
    "selu",
    "share_data",
    "sign",
    "sin",
    "sinh",
    "softplus",
    "softshrink",
    "softsign",
    "stanh",
    "swish",
    "tan",
    "tanh_shrink",
    "thresholded_relu",
    "trunc",
    "add_n",
    "atan2",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "elementwise_pow",
    "floor_divide",
    "fmax",
    "fmin",
    "heaviside",
    "logical_and",
    "logical_or",
    "logical_xor",
    "remainder",
    "trunc_divide",
    "bmm",
    "linear_v2",
    "fused_linear_param_grad_add",
    "amax",
    "amin",
    "argmin",
    "frobenius_norm",
    "logsumexp",
    "mean_all",
    "nansum",
    "p_norm",
    "squared_l2_norm",
    "cumsum",
    "cummax",
    "cummin",
    "argsort",
    "topk",
    "unique",
    "nonzero",
    "expand_as",
    "flatten",
    "stack",
    "unbind",
    "tile",
    "pad",
    "roll",
    "strided_slice",
    "view_slice",
    "triu",
    "tril_triu",
    "c_embedding",
    "gather",
    "gather_nd",
    "index_select",
    "index_put",
    "take_along_axis",
    "put_along_axis",
    "scatter",
    "scatter_nd_add",
    "one_hot",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "c_softmax_with_multi_label_cross_entropy",
    "flashmask_attention",
    "moe_gate_dispatch",
    "moe_combine",
    "conv2d",
    "conv3d",
    "conv2d_transpose",
    "depthwise_conv2d",
    "roi_align",
    "dropout",
    "fused_dropout_add",
    "bernoulli",
    "poisson",
    "fill",
    "full_like",
    "empty_like",
    "numel",
    "adam",
    "adamw",
    "sgd",
    "check_finite_and_unscale",
    "update_loss_scaling",
]
REFUSED = ["conj", "nonzero", "poisson", "unique"]
# Its CPU build lacks the first six, and draws the last three by its own generator or not at all.
UNCOMPARED = ["fused_linear_param_grad_add", "c_softmax_with_multi_label_cross_entropy"]
UNCOMPARED += ["flashmask_attention", "moe_gate_dispatch", "moe_combine", "fused_dropout_add"]
UNCOMPARED += ["dropout", "bernoulli", "empty_like"]


def p_norm(x, porder=2.0, axis=-1, keepdim=False):
    flat = axis is None
    return C.p_norm(x, float(porder), -1 if flat else axis, 1e-12, keepdim, flat)


def batch_norm(x, mean, variance, *affine, **attrs):
    running = mean.detach().clone(), variance.detach().clone()
    return F.batch_norm(x, *running, *affine, **attrs), *running


def adam(update, *settings):
    def call(*given, beta1, beta2):
        state = [x if x is None else x.detach().clone() for x in given]
        flags = [False, 1000, False, False, state[5] is not None]
        update(*state, None, None, beta1, beta2, 1e-8, *settings, *flags)
        return [x for x in (state[0], *state[3:]) if x is not None]

    return call


def unscale(scale, *x):
    made, found = C.check_finite_and_unscale_([each.detach().clone() for each in x], scale)
    return found, *made


def update_loss_scaling(*given, incr_every_n_steps):
    state = [x.detach().clone() for x in given]
    made, *counts = C.update_loss_scaling_(
        state[4:], *state[:4], incr_every_n_steps, 1, 2.0, 0.5, False
    )
    return *counts, *made


_CALLS = {
    "add_n": lambda *x: paddle.add_n(list(x)),
    "stack": lambda *x, axis: paddle.stack(list(x), axis),
    "div_scale": lambda x, scale=1.0: C.div_scale(x, scale),
    "logsigmoid": F.log_sigmoid,
    "elementwise_pow": paddle.pow,
    "linear_v2": lambda *x: C.linear_v2(*x, False),
    "frobenius_norm": lambda x, axis=None: C.frobenius_norm(x, [axis or 0], False, axis is None),
    "p_norm": p_norm,
    "view_slice": lambda x, begin_idx, end_idx: C.view_slice(x, begin_idx, end_idx),
    "tril_triu": lambda x, diagonal, lower: (paddle.tril if lower else paddle.triu)(x, diagonal),
    # Its gradient's kernel adds to memory that it has not cleared.
    "c_embedding": lambda weight, x, start_index: C.c_embedding(
        weight.detach(), x, start_index, -1
    ),
    "index_put": lambda x, value, *at, **attrs: paddle.index_put(x, at, value, **attrs),
    "batch_norm": batch_norm,
    "group_norm": lambda x, *affine, num_groups: F.group_norm(x, num_groups, 1e-5, *affine),
    "instance_norm": lambda x, *affine: F.instance_norm(x, None, None, *affine),
    "depthwise_conv2d": lambda x, w, groups: C.depthwise_conv2d(
        x, w, [1, 1], [0, 0], "EXPLICIT", groups, [1, 1], "NCHW"
    ),
    "roi_align": lambda x, boxes, counts, **attrs: paddle.vision.ops.roi_align(
        x, boxes.detach(), counts, **attrs
    ),
    "fill": lambda x, value: C.fill(x, value),
    "sgd": lambda param, rate, grad: C.sgd_(param.detach().clone(), rate, grad, None, False)[0],
    "adam": adam(C.adam_),
    "adamw": adam(C.adamw_, 1.0, 0.01, True),
    "check_finite_and_unscale": unscale,
    "update_loss_scaling": update_loss_scaling,
}


def function_of(op):
    """It takes our inputs and attributes, and gives the first of our outputs."""
    return _CALLS.get(op) or next(getattr(m, op) for m in (F, paddle, C) if hasattr(m, op))
