"""For each op, a function that draws its inputs and attributes from a random graph so far.

A row keeps the values away from where the op jumps, since rounding could put a right plan on the
other side. A plain elementwise op or reduction needs no row of its own.
"""

import math

import torch

from op_table import BINARY, FORWARD_OPS, REDUCTIONS, UNARY, takes
from shardwise._core import facts
from torch_peers import ACTIVATIONS, matmul, rows_of

COMPARISONS = ["equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"]
# What a graph of each dtype casts to and back. In float64 nothing may round.
DETOURS = {"float64": "float64", "float32": "bfloat16", "float16": "float32", "bfloat16": "float32"}
STEPPED = ["ceil", "floor", "round", "sign", "trunc", "leaky_relu", "relu6", "thresholded_relu"]
STEPPED += ["selu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "softshrink"]
LARGEST, MARGIN = 100, 1e-6


class Unfit(Exception):
    """The drawn call does not suit its values, so another is drawn."""


def require(condition):
    if not condition:
        raise Unfit


def apart(x, y=0):
    """Requires that floats are not nearly equal."""
    require(not x.is_floating_point() or (x - y).abs().min() > MARGIN)


def unary(g):
    return [g.pick()], {}


def positive(g):
    """Positive on any inputs, since `verify` draws its own."""
    x = g.call(g.rng.choice(["square", "sigmoid"]), [g.pick()], {})
    return g.call("scale", x, {"bias": 0.5}), {}


def binary(g):
    x = g.number()
    return g.rng.sample([x, g.beside(x)], 2), {}


def compared(g):
    (x, y), _ = binary(g)
    apart(x.value, y.value)
    return [x, y], {}


def divide(g):
    x = g.pick()
    y = g.beside(x)
    if y.value.abs().min() < 0.1:
        y = g.fresh(y.shape, fit=lambda y: y + y.sign())
    return [x, y], {}


def where(g):
    x = g.pick()
    if g.chance(0.5):
        return [g.beside(x, "bool"), x, g.beside(x)], {}
    y = g.beside(x)
    apart(x.value, y.value)
    return [*g.call(g.rng.choice(COMPARISONS), [x, y], {}), x, g.beside(x)], {}


def relu(g):
    x = g.number()
    apart(x.value)
    return [x], {}


def scale(g):
    x = g.number()
    factor = g.rng.choice([-2, 3] if x.kind == "int64" else [-2, 0.3, 1.5])
    return [x], {"scale": factor, "bias": g.rng.choice([0, 0, 1])}


def cast(g):
    x = g.pick(g.rng.choice(["float64", "float64", "int64", "bool"]))
    if x.kind != "float64":
        return [x], {"dtype": g.dtype}
    if g.chance(0.2):
        apart(x.value, x.value.round())
        return [x], {"dtype": g.rng.choice(["int64", "bool"])}
    return g.call("cast", [x], {"dtype": DETOURS[g.dtype]}), {"dtype": g.dtype}


def swiglu(g):
    x = g.pick(dims=(1, 2, 3))
    return [x] if x.shape[-1] % 2 == 0 and g.chance(0.5) else [x, g.beside(x)], {}


def reduced(g, x):
    axis = g.rng.sample(range(len(x.shape)), g.rng.choice([1, 1, len(x.shape)]))
    return [x], {"axis": axis, "keepdim": g.chance(0.4)}


def fold(g):
    return reduced(g, g.number(dims=(1, 2, 3, 4)))


def prod(g):
    (x,), attrs = fold(g)
    require(rows_of(x.value.double(), attrs["axis"]).prod(-1).abs().max() <= LARGEST)  # No wrap.
    return [x], attrs


def extreme(g):
    (x,), attrs = fold(g)
    ordered = rows_of(x.value, attrs["axis"]).sort().values
    if ordered.shape[-1] > 1:
        apart(ordered[..., [0, -1]], ordered[..., [1, -2]])
    return [x], attrs


def product(g):
    x = g.pick(dims=(2, 3))
    attrs = {"trans_x": len(x.shape) == 2 and g.chance(0.3), "trans_y": g.chance(0.3)}
    shape = [x.shape[-2 if attrs["trans_x"] else -1], g.size()]
    return [x, g.shaped(shape[::-1] if attrs["trans_y"] else shape)], attrs


def batched_product(g):
    if g.chance(0.6):
        return product(g)
    x = g.pick(dims=(1, 2, 3, 4))
    shapes = [x.shape[-1:], [*x.shape[:-2], x.shape[-1], g.size()]]
    return [x, g.shaped(g.rng.choice(shapes))], {}


def linear(g):
    (x, y), attrs = product(g)
    pre = matmul(x.value, y.value, **attrs)
    bias, activation = g.maybe([pre.shape[-1]]), g.rng.choice(list(ACTIVATIONS))
    apart(pre, -bias.value if bias else 0)
    return [x, y, bias], attrs | {"activation": activation}


def einsum(g):
    equation = g.rng.choice(
        ["ij,jk->ki", "bij,bkj->bik", "ij,jk,kl->il", "ij,ij->i", "ijk->kj", "i,j"]
    )
    first, *others = equation.split("->")[0].split(",")
    x = g.pick(dims=[len(first)])
    sizes = {letter: g.size() for letter in "ijkl"} | dict(zip(first, x.shape, strict=True))
    return [x, *(g.shaped([sizes[c] for c in each]) for each in others)], {"equation": equation}


def reshape(g):
    x = g.pick(dims=(1, 2, 3, 4))
    count = math.prod(x.shape)
    factor = g.rng.choice([n for n in range(1, count + 1) if count % n == 0])
    return [x], {"shape": g.rng.choice([[-1], [0, -1], [factor, -1], [-1, 1, factor]])}


def transpose(g):
    x = g.pick(dims=(2, 3, 4))
    return [x], {"perm": g.rng.sample(range(len(x.shape)), len(x.shape))}


def broadcast_to(g):
    x = g.pick(dims=(0, 1, 2, 3))
    return [x], {"shape": [g.size(), *(g.size() if n == 1 else -1 for n in x.shape)]}


def along_a_dim(g):
    x = g.pick(dims=(1, 2, 3, 4))
    return [x], {"axis": g.dim(x)}


def concat(g):
    (x,), attrs = along_a_dim(g)
    shape = x.shape
    shape[attrs["axis"]] = g.size()
    return g.rng.sample([x, x, g.shaped(shape)], g.rng.randint(2, 3)), attrs


def split(g):
    (x,), attrs = along_a_dim(g)
    size = x.shape[attrs["axis"]]
    require(size > 1)
    return [x], attrs | {"num_or_sections": [g.rng.randrange(1, size), -1]}


def window(g):
    (x,), attrs = along_a_dim(g)
    start, end = sorted(g.rng.sample(range(x.shape[attrs["axis"]] + 1), 2))
    bounds = {"axes": [attrs["axis"]], "starts": [start], "ends": [end]}
    return [x], bounds | {"strides": [g.rng.choice([1, 1, 2])]}


def truths(count):
    def row(g):
        x = g.pick("bool")
        return [x, g.beside(x, "bool")][:count], {}

    return row


def floored(g):
    (x, y), _ = divide(g)
    apart(x.value / y.value, (x.value / y.value).round())
    return [x, y], {}


def power(g):
    if g.chance(0.5):
        return [g.pick()], {"y": g.rng.choice([2, 3])}
    (x,), _ = positive(g)
    return [x, *g.call("tanh", [g.beside(x)], {})], {}


def clip(g):
    x = g.pick()
    apart(x.value.abs(), 0.5)
    return [x], {"min": -0.5, "max": 0.5}


def made(g, **attrs):
    return [], attrs | {"dtype": g.dtype}


def constant(g):
    shape = [g.size(), g.size()]
    return made(g, shape=shape, values=(g.numbers.integers(-9, 9, math.prod(shape)) / 4).tolist())


def pad(g):
    x = g.pick(dims=(2, 3, 4))
    mode = g.rng.choice(["constant", "replicate"]) if len(x.shape) == 3 else "constant"
    return [x], {"pad": [g.rng.randrange(3), g.rng.randrange(3)], "mode": mode} if len(
        x.shape
    ) < 4 else {"pad": [1, 0, 0, 1]}


def ordered(g):
    (x,), attrs = along_a_dim(g)
    gaps = x.value.sort(attrs["axis"]).values.diff(dim=attrs["axis"])
    require(gaps.numel() and gaps.min() > MARGIN)
    return [x], attrs


def topk(g):
    (x,), attrs = ordered(g)
    return [x], attrs | {"k": g.rng.randint(1, x.shape[attrs["axis"]])}


def gather(g):
    (x,), attrs = along_a_dim(g)
    return [x, g.indices([g.size()], x.shape[attrs["axis"]])], attrs


def take_along_axis(g):
    (x,), attrs = along_a_dim(g)
    shape = x.shape
    shape[attrs["axis"]] = g.size()
    return [x, g.indices(shape, x.shape[attrs["axis"]])], attrs


def put_along_axis(g):
    (x, indices), attrs = take_along_axis(g)
    return [x, indices, g.beside(indices, "float64")], attrs | {
        "reduce": g.rng.choice(["add", "mean"])
    }


def rows_for(g):
    """x, some places in its first dim, and a row for each."""
    x, count = g.pick(dims=(1, 2, 3)), g.size()
    return x, g.indices([count], x.shape[0]), g.shaped([count, *x.shape[1:]])


def index_put(g):
    x, places, rows = rows_for(g)
    return [x, rows, places], {"accumulate": True}


def one_hot(g):
    classes = g.size()
    return [g.indices([g.size()], classes)], {"num_classes": classes}


def conv2d(g):
    x = heads(g)
    groups = g.rng.choice([1, x.shape[1]])
    weight = g.shaped([2 * groups, x.shape[1] // groups, 2, 1])
    return [x, weight, g.maybe([2 * groups])], {"groups": groups, "padding": [1, 0]}


def layer_norm(g):
    x = g.pick(dims=(1, 2, 3, 4))
    begin = g.rng.choice([-1, g.dim(x)])
    return [x, g.maybe(x.shape[begin:]), g.maybe(x.shape[begin:])], {"begin_norm_axis": begin}


def rms_norm(g):
    (x, *affine), attrs = layer_norm(g)
    added = [g.maybe(x.shape), g.maybe(x.shape[attrs["begin_norm_axis"] :])]
    return [x, *affine, *added * g.chance(0.5)], attrs


def experts(g):
    x, count, width, k = g.pick(dims=[2]), g.size(), g.size(), g.rng.randint(1, 3)
    tokens, hidden = x.shape
    stacks = [
        g.fresh(shape, fit=torch.tanh)
        for shape in ([count, 2 * width, hidden], [count, hidden, width])
    ]
    return [x, g.indices([tokens, k], count), g.shaped([tokens, k]), *stacks], {}


def moe_gate_dispatch(g):
    x, count = g.pick(dims=[2]), g.size()
    require(x.value.requires_grad)
    # Steps that no rounding can reorder.
    logits = g.fresh([x.shape[0], count], fit=lambda values: values.argsort(1).double() / 4)
    attrs = {"k": g.rng.randint(1, count), "capacity": g.size(), "use_pad": g.chance(0.7)}
    return [x, logits], attrs


def moe_combine(g):
    x, shape = g.pick(dims=[2]), [g.size(), g.size()]
    return [x, g.shaped(shape), g.indices(shape, x.shape[0])], {}


def embedding(g):
    table = g.pick(dims=[2])
    rows = table.shape[0]
    ids = g.indices([g.size() for _ in range(g.rng.randint(1, 2))], rows)
    if g.chance(0.3):
        (ids,) = g.call("argmax", [g.fresh([g.size(), rows])], {"axis": 1})
    return [ids, table], {"padding_idx": g.rng.randrange(rows)} if g.chance(0.3) else {}


def cross_entropy(g):
    logits = g.pick(dims=(2, 3))
    *rows, classes = logits.shape
    labels = g.indices(rows, classes)
    labels.value.view(-1)[1 : g.size()] = -100
    weight = g.fresh([classes], fit=torch.exp, grad=False) if g.chance(0.4) else None
    attrs = {"reduction": g.rng.choice(["mean", "mean", "sum", "none"])}
    return [logits, labels, weight], attrs | {"label_smoothing": g.rng.choice([0, 0.1])}


def heads(g):
    """A tensor of [batch, seq, heads, head_dim]."""
    x = g.pick(dims=(2, 3, 4))
    if len(x.shape) == 4:
        return x
    return g.call("unsqueeze", [x], {"axis": [0, 2][: 4 - len(x.shape)]})[0]


def rope(g):
    x = heads(g)
    if x.shape[3] % 2:
        (x,) = g.call("concat", [x, x], {"axis": 3})
    return [x], {"theta": 50.0}


def attention(g):
    q = heads(g)
    batch, seq, count, width = q.shape
    groups = g.rng.choice([n for n in range(1, count + 1) if count % n == 0])
    keys = [batch, g.rng.choice([seq, g.size()]), groups]
    k, v = g.shaped([*keys, width]), g.shaped([*keys, g.rng.choice([width, g.size()])])
    attrs = {"causal": g.chance(0.5), "align_to_last_key": g.chance(0.3)}
    if g.chance(0.3):
        attrs |= {"window": g.size(), "dropout_p": g.rng.choice([0, 0.25]), "seed": g.seed}
    mask = [g.shaped([seq, keys[1]], g.rng.choice(["float64", "bool"]))] if g.chance(0.3) else []
    return [q, k, v, *mask], attrs


def bounded(g):
    """Between 0.25 and 0.75."""
    return g.call("scale", g.call("sigmoid", [g.pick()], {}), {"scale": 0.5, "bias": 0.25}), {}


def off_steps(g):
    """Away from every kink and jump, which lie on multiples of a half."""
    x = g.pick()
    apart(2 * x.value, (2 * x.value).round())
    return [x], {}


def off_zero(g):
    x = g.pick()
    y = g.beside(x)
    apart(x.value)
    apart(y.value)
    return [x, y], {}


def convolution(spatial, transposed=False):
    def row(g):
        x = heads(g)
        if spatial == 3:
            x = g.call("unsqueeze", [x], {"axis": [2]})[0]
        channels = [x.shape[1], 2] if transposed else [2, x.shape[1]]
        inputs = [x, g.shaped([*channels, *[2] * (spatial - 1), 1]), g.maybe([2])]
        return inputs, {"stride": 2} if transposed else {"padding": 1}

    return row


def packed(g):
    x, places, rows = rows_for(g)
    return [x, g.indices([*places.shape, 1], x.shape[0]), rows], {}


def state(g, shape, fit=torch.sigmoid):
    """In the dtype in which the graph's floats are computed."""
    wide = "float64" if g.dtype == "float64" else "float32"
    return g.call("cast", [g.fresh(shape, fit=fit, grad=False)], {"dtype": wide})[0]


def channels(g):
    x = g.pick(dims=(3, 4))
    require(math.prod(x.shape[2:]) > 1)
    return [x, g.maybe(x.shape[1:2]), g.maybe(x.shape[1:2])], {}


def batch_norm(g):
    (x, *affine), _ = channels(g)
    return [x, state(g, x.shape[1:2]), state(g, x.shape[1:2]), *affine], {"training": g.chance(0.7)}


def group_norm(g):
    inputs, _ = channels(g)
    return inputs, {"num_groups": g.rng.choice([1, inputs[0].shape[1]])}


def multi_label(g):
    logits = g.pick(dims=(2, 3))
    shape = [*logits.shape[:-1], 2]
    return [logits, g.indices(shape, logits.shape[-1]), g.fresh(shape, grad=False)], {}


def flashmask(g):
    q = heads(g)
    ranges = g.indices([q.shape[0], 1, q.shape[1], 2], q.shape[1] + 1)
    return [q, g.shaped(q.shape), g.shaped(q.shape), ranges], {"causal": g.chance(0.5)}


def roi_align(g):
    x = heads(g)
    counts = g.indices(x.shape[:1], 1)
    counts.value[-1] = 2
    boxes = g.fresh(
        [2, 4], fit=lambda values: (values > 0).double() * (min(x.shape[2:]) - 1.0), grad=False
    )
    return [x, boxes, counts], {"output_size": 2, "aligned": False}


ROWS = {
    **{op: unary if takes(op, "float32") else truths(1) for op in UNARY},
    **{op: compared if takes(op, "float32") else truths(2) for op in BINARY},
    **dict.fromkeys(REDUCTIONS, lambda g: reduced(g, g.pick(dims=(1, 2, 3, 4)))),
    "matmul": batched_product,
    "fused_gemm_epilogue": linear,
    "einsum": einsum,
    **dict.fromkeys(["add", "subtract", "multiply"], binary),
    "divide": divide,
    "where": where,
    "scale": scale,
    "cast": cast,
    **dict.fromkeys(["relu", "abs"], relu),
    "gelu": lambda g: ([g.pick()], {"approximate": g.chance(0.5)}),
    "squeeze": unary,
    **dict.fromkeys(["log", "log1p", "sqrt", "rsqrt"], positive),
    "swiglu": swiglu,
    "sum": fold,
    "prod": prod,
    **dict.fromkeys(["max", "min", "argmax"], extreme),
    **dict.fromkeys(["any", "all"], lambda g: reduced(g, g.pick("bool", (1, 2, 3, 4)))),
    "reshape": reshape,
    "transpose": transpose,
    "unsqueeze": lambda g: ([g.pick(dims=(0, 1, 2, 3))], {"axis": [g.rng.choice([0, -1])]}),
    "broadcast_to": broadcast_to,
    "concat": concat,
    "split": split,
    "slice": window,
    **dict.fromkeys(["softmax", "log_softmax"], along_a_dim),
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "embedding": embedding,
    "cross_entropy": cross_entropy,
    "rope": rope,
    "moe_gate_dispatch": moe_gate_dispatch,
    "moe_combine": moe_combine,
    "experts": experts,
    "attention": attention,
    **dict.fromkeys(["floor_divide", "remainder"], floored),
    "pow": power,
    "clip": clip,
    "dropout": lambda g: ([g.pick()], {"p": 0.25, "seed": g.seed}),
    "full": lambda g: made(g, shape=[g.size(), g.size()], fill_value=1.5),
    "arange": lambda g: made(g, start=-1, end=g.size(), step=0.75),
    "assign_value": constant,
    "stack": lambda g: ([x := g.pick(dims=(0, 1, 2, 3)), g.shaped(x.shape)], {"axis": -1}),
    "tile": lambda g: ([g.pick(dims=(1, 2, 3))], {"repeat_times": [2, 1]}),
    "pad": pad,
    "roll": lambda g: ([x := g.pick(dims=(1, 2, 3, 4))], {"shifts": 2, "axis": g.dim(x)}),
    **dict.fromkeys(["tril", "triu"], lambda g: ([g.pick(dims=(2, 3, 4))], {})),
    "cumsum": along_a_dim,
    "topk": topk,
    "argsort": ordered,
    **dict.fromkeys(["gather", "index_select"], gather),
    "take_along_axis": take_along_axis,
    "put_along_axis": put_along_axis,
    "scatter": lambda g: (rows_for(g), {"overwrite": False}),
    "index_put": index_put,
    "one_hot": one_hot,
    "conv2d": conv2d,
    "conv3d": convolution(3),
    "conv2d_transpose": convolution(2, transposed=True),
    **dict.fromkeys(["asin", "acos", "atanh", "erfinv", "logit", "tan"], bounded),
    **dict.fromkeys(["log2", "log10", "reciprocal", "lgamma", "digamma"], positive),
    "acosh": lambda g: (g.call("scale", positive(g)[0], {"bias": 1}), {}),
    **dict.fromkeys(STEPPED, off_steps),
    **dict.fromkeys(["atan2", "heaviside"], off_zero),
    "trunc_divide": floored,
    "div_scale": lambda g: ([g.pick()], {"scale": 3}),
    "add_n": lambda g: ([x := g.pick(), g.shaped(x.shape), x], {}),
    "label_smooth": lambda g: ([g.pick(dims=(1, 2, 3))], {}),
    "fused_dropout_add": lambda g: ([x := g.pick(), g.shaped(x.shape)], {"seed": g.seed}),
    "bernoulli": lambda g: ([g.pick()], {"p": 0.5, "seed": g.seed}),
    "full_like": lambda g: ([g.pick()], {"fill_value": 1.5}),
    **dict.fromkeys(["empty_like", "numel", "squared_l2_norm", "flatten"], unary),
    "linear_v2": lambda g: (
        [x := g.pick(dims=(1, 2, 3)), g.shaped([x.shape[-1], 3]), g.maybe([3])],
        {},
    ),
    "argmin": extreme,
    **dict.fromkeys(["cummax", "cummin"], ordered),
    "expand_as": lambda g: ([x := g.pick(dims=(0, 1, 2)), g.fresh([2, *x.shape], grad=False)], {}),
    "unbind": along_a_dim,
    "view_slice": lambda g: (
        [x := g.pick(dims=(1, 2, 3))],
        {"begin_idx": x.shape[0] // 2, "end_idx": x.shape[0]},
    ),
    "tril_triu": lambda g: ([g.pick(dims=(2, 3, 4))], {"lower": g.chance(0.5)}),
    "gather_nd": lambda g: (packed(g)[0][:2], {}),
    "scatter_nd_add": packed,
    "c_embedding": lambda g: ([x := g.pick(dims=[2]), g.indices([3], x.shape[0] + 1)], {}),
    "batch_norm": batch_norm,
    "group_norm": group_norm,
    "instance_norm": channels,
    "c_softmax_with_multi_label_cross_entropy": multi_label,
    "flashmask_attention": flashmask,
    "roi_align": roi_align,
}
# test_updates has the ops that come after a backward pass. `fill` would cut a gradient off.
WITHOUT_ROWS = {op for op in FORWARD_OPS if facts(op)[0] == "Optimizers"}
WITHOUT_ROWS |= {"fused_linear_param_grad_add", "fill"}
# The results that later ops may read, where that is not all of them.
RESULTS = {"fused_gemm_epilogue": [0], "layer_norm": [0], "rms_norm": [0, 2], "cross_entropy": [0]}
RESULTS |= {op: [0] for op in ["batch_norm", "group_norm", "instance_norm"]}
RESULTS["c_softmax_with_multi_label_cross_entropy"] = [0]
