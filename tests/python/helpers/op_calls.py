"""Valid calls of every op, at any sizes."""

import shardwise as sw
from op_table import BINARY, REDUCTIONS, UNARY, takes


def operand(op, shape):
    return shape if takes(op, "float32") else (shape, "bool")


def table(m, k, v):
    """(op, inputs, attrs) with `m` rows, a hidden size `k` and a vocabulary of `v`.

    An input is a shape of floats, or a (shape, dtype).
    """
    x, labels = [m, k], ([m], "int64")
    yield "matmul", [x, [k, m]], {}
    for activation in ["none", "relu"]:
        yield "fused_gemm_epilogue", [x, [k, m], [m]], {"activation": activation}
    yield "einsum", [x, x], {"equation": "ik,jk->ij"}
    for op in [*BINARY, "swiglu", "pow"]:
        yield op, [operand(op, [k]), operand(op, [1] if f"{op}_grad" in sw.ops() else [k])], {}
    yield "where", [([k], "bool"), [k], [1]], {}
    for bias in [0, 0.5]:
        yield "scale", [[k]], {"scale": -3, "bias": bias}
    for dtype in ["float32", "int32", "bool"]:
        yield "cast", [[k]], {"dtype": dtype}
    for op in sorted({*UNARY} - {"scale", "clip"}):
        yield op, [operand(op, [k])], {}
    yield "add_n", [[k]] * 3, {}
    yield "label_smooth", [x], {}
    yield "dropout", [[k]], {}
    yield "fused_dropout_add", [[k], [k]], {}
    yield "bernoulli", [[k]], {"p": 0.5}
    yield "full_like", [[k]], {"fill_value": 2}
    yield "fill", [[k]], {"value": 2}
    for op in ["empty_like", "numel", "squared_l2_norm", "flatten", "unbind"]:
        yield op, [x], {}
    yield "clip", [[k]], {"min": -0.5, "max": 1}
    for op in sorted({*REDUCTIONS} - {"max"}):
        yield op, [x], {"axis": 1}
    for op in ["any", "all"]:
        yield op, [([k], "bool")], {}
    yield "max", [[m, v]], {"axis": 1}
    yield "reshape", [[k, 2]], {"shape": [2 * k]}
    yield "transpose", [x], {"perm": [1, 0]}
    yield "squeeze", [[1, k]], {"axis": [0]}
    yield "unsqueeze", [[k]], {"axis": [0]}
    yield "broadcast_to", [[m, 1]], {"shape": x}
    yield "concat", [[k, 1], [k, 2]], {"axis": 1}
    yield "split", [[k, 2]], {"axis": 1, "num_or_sections": 2}
    yield "slice", [[k, 2]], {"axes": [1], "starts": [1], "ends": [2]}
    yield "expand_as", [[m, 1], x], {}
    yield "view_slice", [[3, k]], {"begin_idx": 1, "end_idx": 3}
    yield "stack", [[k], [k]], {"axis": 1}
    yield "tile", [[k, 2]], {"repeat_times": [2]}
    yield "pad", [[k, 2]], {"pad": [1, 2]}
    yield "roll", [[k, 3]], {"shifts": 1, "axis": 1}
    for op in ["tril", "triu", "tril_triu"]:
        yield op, [[k, m, 2]], {}
    for op in ["cumsum", "cummax", "cummin", "argsort"]:
        yield op, [x], {"axis": 1}
    yield "topk", [x], {"k": 1}
    places = ([k], "int64")
    for op in ["gather", "index_select"]:
        yield op, [[m, m], places], {}
    yield "take_along_axis", [x, ([2, k], "int64")], {"axis": 0}
    yield "put_along_axis", [x, ([1, k], "int64"), [1, k]], {"axis": 0}
    yield "scatter", [x, ([1], "int64"), [1, k]], {}
    yield "index_put", [[m, 2], [k, 2], places], {"accumulate": True}
    yield "gather_nd", [[m, m], ([k, 1], "int64")], {}
    yield "scatter_nd_add", [[m, 2], ([k, 1], "int64"), [k, 2]], {}
    yield "c_embedding", [[m, m], places], {}
    yield "roi_align", [[1, m, 3, 3], [2, 4], ([1], "int32")], {"output_size": 2}
    yield "conv3d", [[m, m, 2, 1, 2], [m, m, 1, 1, 2]], {}
    yield "conv2d_transpose", [[m, m, 2, 2], [m, m, 2, 1], [m]], {}
    yield "linear_v2", [x, [k, m], [m]], {}
    totals = [([k, m], "float32"), ([m], "float32")]
    yield "fused_linear_param_grad_add", [x, [m, m], *totals], {}
    one, state = ([1], "float32"), ([k], "float32")
    yield "sgd", [[k], one, [k]], {}
    for op in ["adam", "adamw"]:
        yield op, [[k], [k], one, state, state, state, one, one], {}
    yield "check_finite_and_unscale", [one, [k]], {}
    count = ([1], "int32")
    yield "update_loss_scaling", [([1], "bool"), one, count, count, [k]], {}
    yield "batch_norm", [[k, m], *[([m], "float32")] * 2, [m], [m]], {"training": True}
    yield "group_norm", [[m, 2 * m, k]], {"num_groups": m}
    yield "instance_norm", [[m, m, k], [m], [m]], {}
    yield "c_softmax_with_multi_label_cross_entropy", [x, ([m, 2], "int64"), [m, 2]], {}
    yield "flashmask_attention", [*[[m, m, m, 2]] * 3, ([m, 1, m, 2], "int32")], {}
    yield "one_hot", [places], {"num_classes": m}
    yield "conv2d", [[m, k, 2, 2], [m, k, 2, 1], [m]], {}
    for op in ["softmax", "log_softmax"]:
        yield op, [x], {}
    yield "layer_norm", [x, [k], [k]], {}
    yield "rms_norm", [x], {}
    yield "rms_norm", [x, [k], [k], x, [k]], {}
    yield "embedding", [([k], "int64"), [m, m]], {}
    yield "embedding", [labels, [k, 1]], {}
    yield "cross_entropy", [x, labels], {"reduction": "none"}
    yield "cross_entropy", [[k, m], ([k], "int64")], {}
    yield "cross_entropy", [x, labels, [k]], {"reduction": "sum", "label_smoothing": 0.1}
    yield "experts", [x, ([m, m], "int64"), [m, m], [4, 2 * m, k], [4, k, m]], {}
    yield "moe_gate_dispatch", [x, [m, 3]], {"k": 2, "capacity": 1 + m // 3}
    yield "moe_combine", [[m + 2, k], [m, m], ([m, m], "int64")], {}
    yield "rope", [[1, k, m, 2]], {}
    yield "attention", [[1, m, m, 2], [1, k, 1, 2], [1, k, 1, 2]], {}
    yield "attention", [[m, m, m, 2]] * 3, {"causal": True}


def calls_of(op, sizes, mesh, dtype="float32"):
    """(replicated inputs, attrs) of the op's rows. A gradient op has those of its forward op."""

    def spec(given):
        shape, kind = given if isinstance(given, tuple) else (given, dtype)
        return sw.TensorSpec(shape, mesh, dtype=kind)

    return [
        ([spec(given) for given in inputs], attrs)
        for name, inputs, attrs in table(*sizes)
        if name == op or (f"{name}_grad" == op and attrs.get("dtype", "float").startswith("float"))
    ]


def plan_of(op, inputs, attrs):
    """The plan of `op` for one of those calls."""
    plan = sw.infer_forward(op.removesuffix("_grad"), inputs, attrs)
    return sw.infer_grad(plan) if op.endswith("_grad") else plan
