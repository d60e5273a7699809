"""The calls on which each op is compared with PyTorch."""

import numpy as np

from op_table import BINARY, REDUCTIONS, UNARY, takes
from torch_peers import ACTIVATIONS

CURVED = [
    "asinh",
    "atan",
    "ceil",
    "celu",
    "cosh",
    "digamma",
    "elu",
    "floor",
    "hardshrink",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "lgamma",
    "logsigmoid",
    "mish",
    "relu6",
    "selu",
    "sign",
    "sinh",
    "softshrink",
    "softsign",
    "stanh",
    "tan",
    "tanh_shrink",
    "thresholded_relu",
    "trunc",
]


def cases():
    """An op, its inputs and its attributes."""
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.normal(size=shape)

    def positive(*shape):
        return rng.uniform(0.5, 2, size=shape)

    def few(*shape):
        """Ties and zeros are common."""
        return rng.integers(-1, 3, size=shape).astype(np.float64)

    def places(limit, *shape):
        return rng.integers(limit, size=shape)

    for op in [*BINARY, "pow"]:
        if takes(op, "float64"):
            yield op, [few(4, 1, 5) + (2 if op == "pow" else 0), few(3, 1) + 2], {}
        if takes(op, "int64"):
            yield op, [places(19, 4, 5) - 9, np.array([3, -2, 1, -1, 7])], {}
        if takes(op, "bool"):
            yield op, [few(4, 5) > 0, few(5) > 0], {}
    for op in ["floor_divide", "remainder"]:
        yield op, [np.array([[1, -1, 7.5, -7.5, 0]]).T, np.array([0.1, -0.1, 2.5, -2])], {}
    for op in UNARY:
        if op not in ("clip", "asin", "acos", "atanh", "erfinv", "logit", "acosh", *CURVED):
            yield op, [positive(4, 5) if takes(op, "float64") else places(99, 4, 5) - 50], {}
    for op in ["asin", "acos", "atanh", "erfinv", "logit"]:
        yield (
            op,
            [np.append(rng.uniform(-1, 1, 9), [1e-30, 0.5, 0.999]) ** (1 + (op == "logit"))],
            {},
        )
    for op in [*CURVED, "acosh"]:
        wide = np.append(3 * normal(9), [1e-9, -0.999, 1.001, -25.25, 300.5])
        yield op, [1.001 + np.abs(wide) if op == "acosh" else wide], {}
    yield "round", [np.array([0.5, 1.5, -2.5, 0.49999999999999994, 2**53, 7.25])], {}
    yield "round", [9 * normal(9)], {"decimals": 1}
    yield "log2", [2.0 ** np.arange(-3, 60, 7)], {}
    yield "div_scale", [normal(4, 5)], {"scale": 4.0}
    yield "add_n", [*normal(6, 4, 5)], {}
    yield "label_smooth", [positive(4, 5)], {}
    yield "label_smooth", [positive(4, 5), positive(1, 5)], {"epsilon": 0.25}
    yield "fused_dropout_add", [*normal(2, 4, 5)], {"p": 0.3, "seed": 5}
    yield "bernoulli", [normal(4, 5)], {"p": 0.3, "seed": 5}
    yield "full_like", [normal(4, 5)], {"fill_value": 1.5}
    yield "fill", [normal(4, 5)], {"value": 1.5}
    for op in ["empty_like", "numel", "squared_l2_norm", "unbind", "flatten"]:
        yield op, [normal(3, 4, 5)], {}
    yield "pow", [few(4, 5)], {"y": 3}
    yield "clip", [few(4, 5)], {"min": 0, "max": 1.5}
    yield "softplus", [9 * normal(9)], {"beta": 2, "threshold": 5}
    yield "dropout", [normal(4, 5)], {"p": 0.3, "seed": 2**40 + 1}
    yield "where", [few(4, 1) > 0, normal(5), normal(3, 1, 1)], {}
    yield "scale", [normal(4, 5)], {"scale": 0.3, "bias": 2}
    yield "cast", [3 * normal(7)], {"dtype": "int32"}
    yield "cast", [few(7).astype("float32")], {"dtype": "float64"}
    for op in ["relu", "gelu", "silu", "sigmoid", "tanh", "softplus", "erf", "abs", "sin", "cos"]:
        yield op, [np.append(normal(9), [0, -800, 800])], {}
    for op in ["expm1", "log1p"]:
        yield op, [np.append(normal(9) / 5, [0, 1e-20, -1e-9, 0.499, -0.499, 30])], {}
    yield "gelu", [normal(9)], {"approximate": True}
    yield "swiglu", [normal(4, 5), normal(5)], {}
    yield "swiglu", [normal(4, 6)], {}

    for op in ["sum", "mean", "max", "min"]:
        yield op, [few(4, 3, 5)], {"axis": [0, -1], "keepdim": True}
    for op in REDUCTIONS:
        yield op, [few(12, 4)], {"axis": 1}
        yield op, [few(2, 5)], {}
    yield "nansum", [np.array([[1, np.nan], [np.nan, 4]])], {"axis": 0}
    for order in [0, 1, 3, -2, np.inf, -np.inf]:
        yield "p_norm", [normal(4, 5)], {"porder": order}
    yield "prod", [normal(3, 4)], {"axis": 0}
    yield "argmax", [np.array([1, 9, np.nan, 9, np.nan])], {}
    yield "argmax", [2**60 + np.array([0, 1, 2, 2, 1])], {}

    yield "reshape", [normal(6, 4, 3)], {"shape": [0, -1, 2]}
    yield "transpose", [normal(2, 3, 4)], {"perm": [1, 2, 0]}
    yield "squeeze", [normal(1, 4, 1)], {"axis": [0, 1]}
    yield "unsqueeze", [normal(3, 4)], {"axis": [0, -2]}
    yield "broadcast_to", [normal(3, 1)], {"shape": [2, -1, 4]}
    yield "concat", [normal(4, 2), normal(4, 3)], {"axis": -1}
    yield "split", [normal(6, 4)], {"num_or_sections": 3}
    yield "split", [normal(6, 4)], {"num_or_sections": [1, -1]}
    yield "slice", [normal(4, 3, 5)], {"axes": [0, -1], "starts": [1, -3], "ends": [99, -1]}

    bounds = {"axes": [1, 2], "starts": [-1, 1], "ends": [-99, 9], "strides": [-2, 3]}
    yield "slice", [normal(4, 5, 6)], bounds
    yield "expand_as", [normal(3, 1), places(2, 2, 3, 4)], {}
    yield "view_slice", [normal(6, 4)], {"begin_idx": 1, "end_idx": 5}
    yield "tril_triu", [normal(4, 5)], {"diagonal": 1, "lower": True}
    yield "stack", [normal(4, 3), normal(4, 3)], {"axis": 1}
    yield "tile", [normal(3, 2)], {"repeat_times": [2, 1, 3]}
    yield "pad", [normal(4, 3)], {"pad": [2, -1], "value": 1.5}
    for mode in ["reflect", "replicate", "circular"]:
        yield "pad", [normal(2, 2, 4, 3)], {"pad": [2, 1, 0, 3], "mode": mode}
    yield "roll", [normal(4, 3, 5)], {"shifts": [-5, 2], "axis": [0, -1]}
    yield "roll", [normal(4, 3)], {"shifts": 5}
    for op in ["tril", "triu"]:
        yield op, [normal(2, 4, 5)], {"diagonal": 1}
    yield "full", [], {"shape": [4, 5], "fill_value": 2**62 + 1, "dtype": "int64"}
    yield "arange", [], {"start": 2.0, "end": -1.0, "step": -0.3, "dtype": "float64"}
    yield "arange", [], {"start": 2**60, "end": 2**60 + 30, "step": 7, "dtype": "int64"}
    yield (
        "assign_value",
        [],
        {"shape": [2, 2], "values": [1, -(2**62) - 1, 2**63 - 1, -3], "dtype": "int64"},
    )

    yield "cumsum", [normal(4, 7)], {"axis": -1}
    yield "cumsum", [places(99, 6, 3).astype("int8")], {}
    for op in ["cummax", "cummin"]:
        yield op, [few(4, 9)], {"axis": 1}
        yield op, [few(12, 2)], {}
    for largest in [True, False]:
        yield "topk", [few(3, 11)], {"k": 4, "largest": largest}
        yield (
            "argsort",
            [np.where(few(9, 4) > 1, np.nan, few(9, 4))],
            {"axis": 0, "descending": largest},
        )
    yield "topk", [2**60 + places(9, 2, 9)], {"k": 2}
    for op in ["gather", "index_select"]:
        yield op, [normal(4, 5), places(5, 7)], {"axis": 1}
    yield "take_along_axis", [normal(4, 5), places(5, 1, 7)], {"axis": 1}
    # PyTorch gives a gradient to a value that is written over, so no place is written twice.
    yield "put_along_axis", [normal(4, 5), normal(4, 5).argsort()[:, :3], normal(4, 3)], {"axis": 1}
    for reduce in ["add", "mul", "mean", "amax", "amin"]:
        for own in [True, False]:
            attrs = {"axis": 1, "reduce": reduce, "include_self": own}
            yield "put_along_axis", [few(4, 5) + 0.5 * (not own), places(5, 4, 6), few(4, 6)], attrs
    yield "scatter", [normal(5, 4), np.array([3, 0]), normal(2, 4)], {}
    yield "scatter", [normal(5, 4), np.array([3, 0, 3]), normal(3, 4)], {"overwrite": False}
    yield "index_put", [normal(5, 4), normal(4), np.array([-1, 2])], {}
    yield (
        "index_put",
        [normal(3, 2, 4), normal(5, 4), places(3, 2, 1), places(2, 5)],
        {"accumulate": True},
    )
    yield "gather_nd", [normal(3, 4, 5), places(3, 6, 2)], {}
    yield "scatter_nd_add", [normal(3, 4, 5), places(3, 6, 2), normal(6, 5)], {}
    yield "c_embedding", [normal(4, 5), places(8, 2, 6)], {"start_index": 2}
    boxes = np.array([[0.5, 1, 7, 6.25], [2, 2, 2.5, 3], [-4, 3, 12, 20], [5, 1, 3, 4]])
    for attrs in [{"spatial_scale": 0.75}, {"sampling_ratio": 2, "aligned": False}]:
        arrays = [normal(3, 2, 5, 6), boxes, np.array([3, 0, 1], "int32")]
        yield "roi_align", arrays, attrs | {"output_size": 2}
    yield "conv3d", [normal(2, 2, 3, 4, 3), normal(3, 2, 2, 1, 2), normal(3)], {"padding": 1}
    attrs = {"groups": 2, "stride": [2, 3], "padding": [1, 0], "output_padding": [1, 2]}
    yield "conv2d_transpose", [normal(2, 4, 3, 2), normal(4, 2, 3, 2), normal(4)], attrs
    yield "one_hot", [places(5, 4, 3)], {"num_classes": 5}
    yield "conv2d", [normal(2, 3, 4, 5), normal(4, 3, 2, 3), normal(4)], {}
    attrs = {"groups": 2, "stride": [2, 1], "padding": [1, 2], "dilation": [1, 2]}
    yield "conv2d", [normal(2, 4, 4, 5), normal(6, 2, 2, 3)], attrs

    for equation, shapes in [
        ("bqd,bkd->bqk", [(2, 3, 4), (2, 5, 4)]),
        ("...ij, ...jk", [(2, 1, 3, 4), (3, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("ij,ij->i", [(3, 1), (3, 4)]),
        ("bA", [(3, 4)]),
        ("i...->...", [(3, 4)]),
    ]:
        yield "einsum", [normal(*shape) for shape in shapes], {"equation": equation}

    masked = np.array([[1e4, 1e4 - 1, -np.inf, -np.inf], [0, 1, 2, -np.inf]])
    for op in ["softmax", "log_softmax"]:
        yield op, [normal(4, 5, 2)], {"axis": 1}
        yield op, [masked], {"axis": -1}
    yield "layer_norm", [normal(4, 5) + 100], {}
    attrs = {"begin_norm_axis": 1, "epsilon": 0.1}
    yield "layer_norm", [normal(4, 2, 5), normal(2, 5), normal(2, 5)], attrs
    for training in [True, False]:
        arrays = [normal(4, 3, 5), normal(3), positive(3), *normal(2, 3)]
        yield "batch_norm", arrays, {"training": training}
    yield "group_norm", [normal(2, 6, 2, 3), *normal(2, 6)], {"num_groups": 2}
    yield "instance_norm", [normal(2, 3, 2, 4), *normal(2, 3)], {}
    for sums in [True, False]:
        arrays = [normal(3, 7), np.array([[0, 6], [-100, 3], [2, 2]]), positive(3, 2)]
        yield "c_softmax_with_multi_label_cross_entropy", arrays, {"sum_multi_label_loss": sums}
    one = np.array([0.25])
    yield "sgd", [normal(4, 5), one, normal(4, 5)], {}
    for op, peak in [("adam", positive(4, 5)), ("adamw", None)]:
        state = [normal(4, 5), positive(4, 5), peak, one, 2 * one]
        yield op, [*normal(2, 4, 5), one, *state], {"beta1": 0.75, "beta2": 0.5}
    yield "check_finite_and_unscale", [one, normal(4, 5), normal(3)], {}
    for found in [True, False]:
        state = [np.array([found]), 32 * one, np.array([1], "int32"), np.array([0], "int32")]
        yield "update_loss_scaling", [*state, normal(4, 5), normal(3)], {"incr_every_n_steps": 2}
    for attrs in [{}, {"padding_idx": -2}]:
        yield "embedding", [np.array([[0, 5, 5], [6, 1, 6]]), normal(7, 4)], attrs
    for ids in ([[0, 4], [2, 2], [4, 1], [0, 2], [4, 0]], [[3, 3]] * 5):
        stacks = [normal(5, 6, 4), normal(5, 4, 3)]
        yield "experts", [normal(5, 4), np.array(ids), normal(5, 2), *stacks], {}
    yield "moe_gate_dispatch", [normal(7, 3), normal(7, 4)], {"k": 2, "capacity": 3}
    attrs = {"k": 3, "capacity": 4, "use_pad": False}
    yield "moe_gate_dispatch", [normal(7, 3), normal(7, 4), normal(4)], attrs
    yield "moe_combine", [normal(5, 3), normal(3, 2), np.array([[0, 4], [4, 4], [2, 0]])], {}
    labels = np.array([0, 6, -100, 3, 3])
    for kind in ["mean", "sum", "none"]:
        attrs = {"reduction": kind, "label_smoothing": 0.2}
        yield "cross_entropy", [normal(5, 7), labels], attrs
        yield "cross_entropy", [normal(5, 7), labels, positive(7)], attrs
    yield "cross_entropy", [masked, np.array([1, 2])], {}
    yield "cross_entropy", [normal(2, 3), np.array([1, 1])], {"ignore_index": 1}
    yield "rope", [normal(2, 5, 3, 4)], {"theta": 50.0}
    for heads, kv_heads, queries, keys in [(3, 3, 5, 5), (10, 2, 5, 4), (2, 1, 140, 150)]:
        arrays = [normal(1, queries, heads, 4), *normal(2, 1, keys, kv_heads, 4)]
        yield "attention", arrays, {"causal": True}
        yield "attention", arrays, {"scale": 0.7}
    yield "rope", [normal(2, 5, 3, 4), places(10**5, 2, 5)], {"interleaved": True}
    arrays = [normal(2, 4, 4, 3), *normal(2, 2, 7, 2, 3)]
    hidden = few(2, 1, 4, 7) > 0
    hidden[0, 0, 1] = False  # This query sees no key.
    yield "attention", [*arrays, hidden], {}
    yield "attention", [*arrays, np.where(hidden, normal(4, 4, 7), -np.inf)], {"causal": True}
    yield "attention", [*arrays, normal(4, 7)], {"dropout_p": 0.4, "seed": 3}
    yield "attention", arrays, {"causal": True, "align_to_last_key": True, "window": 3}
    yield "attention", arrays, {"window": 2}

    for causal, heads, ends in [(True, 1, 1), (True, 2, 2), (False, 4, 2), (False, 2, 4)]:
        ranges = places(8, 2, heads, 7, ends).astype("int32")
        arrays = [normal(2, 7, 4, 3), *normal(2, 2, 7, 2, 3), ranges]
        yield "flashmask_attention", arrays, {"causal": causal}
    yield "flashmask_attention", arrays[:3], {}

    yield "linear_v2", [few(2, 3, 4), few(4, 5), few(5)], {}
    yield "fused_linear_param_grad_add", [few(2, 3, 4), few(2, 3, 5), few(4, 5), few(5)], {}
    yield "matmul", [few(2, 3, 4), few(5, 4)], {"trans_y": True}
    for activation in ACTIVATIONS:
        yield "fused_gemm_epilogue", [few(3, 4), few(4, 5), few(5)], {"activation": activation}
    yield "rms_norm", [normal(4, 5)], {}
    yield "rms_norm", [normal(4, 5), few(5), normal(5)], {"epsilon": 0.1}
