"""The calls that an audit of a framework asks about."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._core import Mesh, TensorSpec, facts, infer_forward, ops, signature
from .judge import Question, results_of


def _family(title: str, *inputs: str) -> tuple[str, ...]:
    """The ops of one table that take these inputs."""
    return tuple(op for op in ops() if facts(op)[0] == title and signature(op)[0] == [*inputs])


def _is_of_floats(op: str, count: int) -> bool:
    with contextlib.suppress(ValueError):
        return bool(infer_forward(op, [TensorSpec([], Mesh([1]))] * count))
    return False


# Those that need an attribute, or whose rules turn on one, have calls of their own below.
UNARY = tuple(op for op in _family("Elementwise ops", "x") if op not in ("cast", "clip", "scale"))
BINARY = (*_family("Elementwise ops", "x", "y"), "elementwise_pow")
REDUCTIONS = tuple(
    op
    for op in _family("Reductions", "x")
    if op not in ("argmax", "argmin", "mean_all", "p_norm", "squared_l2_norm")
)
_DTYPES = {"#": "int64", "%": "int32", "?": "bool"}


def _elementwise(op: str, dims: str) -> Call:
    words = dims.split()
    mark = "?" if op.startswith("logical") else "" if _is_of_floats(op, len(words)) else "%"
    return Call(op, " ".join(mark + word for word in words))


class Call(NamedTuple):
    op: str
    dims: str
    """A word for each input. A letter is a size that varies and a digit one that does not. "#"
    marks indices, "%" other integers, "?" bools, and "-" an absent input."""
    attrs: Mapping[str, Any] = {}

    def questions(self, mesh: Mesh, direction: str) -> Iterator[Question]:
        """With even shards, with uneven ones, and with each dim in turn of size 1."""
        letters = sorted(set(filter(str.isalpha, self.dims)))
        even = {letter: mesh.size * (i + 1) for i, letter in enumerate(letters)}
        uneven = dict(zip(letters, (5, 7, 11, 13), strict=False))
        ones = [even | {letter: 1} for letter in letters] if len(mesh.shape) == 1 else []
        for sizes in (even, uneven, *ones):
            inputs = [_spec(word, sizes, mesh) for word in self.dims.split()]
            try:
                outputs = results_of(self.op, inputs, self.attrs, mesh)
            except ValueError:
                if sizes is even:
                    raise
                continue  # The attributes do not fit these sizes.
            yield Question(self.op, self.attrs, direction, inputs, outputs)


def _spec(word: str, sizes: Mapping[str, int], mesh: Mesh) -> TensorSpec | None:
    shape = [sizes.get(dim) or int(dim) for dim in word if dim.isalnum()]
    return None if word == "-" else TensorSpec(shape, mesh, dtype=_DTYPES.get(word[0], "float32"))


CALLS = (
    Call("matmul", "mk kn"),
    Call("matmul", "km nk", {"trans_x": True, "trans_y": True}),
    Call("matmul", "bmk bkn"),
    Call("fused_gemm_epilogue", "mk kn n"),
    Call("fused_gemm_epilogue", "mk kn n", {"activation": "relu"}),
    Call("einsum", "bmk kn", {"equation": "bmk,kn->bnm"}),
    Call("bmm", "bmk bkn"),
    Call("linear_v2", "mk kn n"),
    Call("fused_linear_param_grad_add", "mk mn kn n"),
    Call("conv2d", "bc3w nc21"),
    Call("depthwise_conv2d", "b43w 4121", {"groups": 4}),
    Call("conv3d", "bc22w nc121"),
    Call("conv2d_transpose", "bc2w cn21"),
    *(_elementwise(op, "mn") for op in UNARY),
    *(_elementwise(op, dims) for op in BINARY for dims in ("mn mn", "m1 n")),
    Call("clip", "mn", {"min": -0.5, "max": 1.0}),
    Call("pow", "mn", {"y": 3.0}),
    Call("add_n", "mn mn"),
    Call("label_smooth", "mn"),
    # No two generators draw alike, so these leave nothing to chance.
    Call("dropout", "mn", {"p": 0.0}),
    Call("fused_dropout_add", "mn mn", {"p": 0.0}),
    Call("bernoulli", "mn", {"p": 1.0}),
    Call("fill", "mn", {"value": 2.0}),
    Call("full_like", "mn", {"fill_value": 2.0}),
    Call("empty_like", "mn"),
    Call("where", "?mn mn n"),
    Call("scale", "mn", {"scale": 2.0}),
    Call("scale", "mn", {"scale": 2.0, "bias": 1.0}),
    Call("cast", "mn", {"dtype": "float64"}),
    Call("cast", "mn", {"dtype": "int32"}),
    Call("swiglu", "mn mn"),
    Call("swiglu", "mn"),
    *(Call(op, "?" * (op in ("any", "all")) + "mn", {"axis": [1]}) for op in REDUCTIONS),
    *(Call(op, "mn", {"axis": 1}) for op in ("argmax", "argmin", "argsort")),
    *(Call(op, "mn", {"axis": 1}) for op in ("cumsum", "cummax", "cummin")),
    *(Call("p_norm", "mn", {"porder": order, "axis": [1]}) for order in (1.0, 2.0)),
    Call("mean_all", "mn"),
    Call("squared_l2_norm", "mn"),
    Call("topk", "mn", {"k": 1}),
    Call("reshape", "bmn", {"shape": [0, -1]}),
    Call("reshape", "mn", {"shape": [0, 2, -1]}),
    Call("transpose", "bmn", {"perm": [2, 0, 1]}),
    Call("squeeze", "m1n", {"axis": [1]}),
    Call("unsqueeze", "mn", {"axis": [1]}),
    Call("broadcast_to", "m1", {"shape": [-1, 6]}),
    Call("concat", "mk mn", {"axis": 1}),
    Call("split", "mn", {"axis": 1, "num_or_sections": 2}),
    Call("slice", "mn", {"axes": [1], "starts": [1], "ends": [3]}),
    Call("strided_slice", "mn", {"axes": [1], "starts": [0], "ends": [3], "strides": [2]}),
    Call("flatten", "bmn", {"start_axis": 1, "stop_axis": 2}),
    Call("expand_as", "m1 mn"),
    Call("stack", "mn mn", {"axis": 1}),
    Call("unbind", "m2n", {"axis": 1}),
    Call("tile", "mn", {"repeat_times": [1, 2]}),
    Call("pad", "bmn", {"pad": [0, 0, 0, 0, 1, 2]}),
    Call("roll", "mn", {"shifts": [1], "axis": [1]}),
    *(Call(op, "bmn") for op in ("tril", "triu", "tril_triu")),
    *(Call(op, "mn #k", {"axis": 1}) for op in ("gather", "index_select")),
    Call("gather_nd", "mn #k1"),
    Call("take_along_axis", "mn #mk", {"axis": 1}),
    Call("put_along_axis", "mn #m1 m1", {"axis": 1}),
    Call("scatter", "mn #1 1n"),
    Call("scatter_nd_add", "mn #k1 kn"),
    Call("index_put", "mn kn #k", {"accumulate": True}),
    Call("one_hot", "#mn", {"num_classes": 3}),
    Call("roi_align", "1c33 b4 %1", {"output_size": [2]}),
    Call("softmax", "mn"),
    Call("log_softmax", "mn"),
    Call("layer_norm", "bmn n n"),
    Call("rms_norm", "bmn n"),
    Call("batch_norm", "bc2w c c c c", {"training": True}),
    Call("group_norm", "b42w 4 4", {"num_groups": 2}),
    Call("instance_norm", "bc2w c c"),
    Call("embedding", "#bm vn"),
    Call("c_embedding", "vn #bm"),
    Call("c_softmax_with_multi_label_cross_entropy", "bmv #bm2 bm2"),
    Call("moe_combine", "vn m2 #m2"),
    Call("cross_entropy", "mv #m1", {"reduction": "none"}),
    Call("rope", "bsh4"),
    Call("attention", "bsh8 bsh8 bsh8", {"causal": True}),
    Call("attention", "bs48 bs28 bs28"),
    *(Call(op, "mn mn 1 mn mn - 1 1") for op in ("adam", "adamw")),
    *(
        Call(f"{op}_grad", "mn mn")
        for op in ("relu", "gelu", "silu", "logit", "softmax", "log_softmax")
    ),
    Call("rms_norm_grad", "mn n m mn"),
    Call("embedding_grad", "#m m6", {"table_shape": [6, 6]}),
)
