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
    yield "stack", [[k], [k]], {"axis": 1}
    yield "tile", [[k, 2]], {"repeat_times": [2]}
    yield "pad", [[k, 2]], {"pad": [1, 2]}
    yield "roll", [[k, 3]], {"shifts": 1, "axis": 1}
    for op in ["tril", "triu"]:
        yield op, [[k, m, 2]], {}
    for op in ["cumsum", "argsort"]:
        yield op, [x], {"axis": 1}
    yield "topk", [x], {"k": 1}
    places = ([k], "int64")
    for op in ["gather", "index_select"]:
        yield op, [[m, m], places], {}
    yield "take_along_axis", [x, ([2, k], "int64")], {"axis": 0}
    yield "put_along_axis", [x, ([1, k], "int64"), [1, k]], {"axis": 0}
    yield "scatter", [x, ([1], "int64"), [1, k]], {}
    yield "index_put", [[m, 2], [k, 2], places], {"accumulate": True}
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
