"""A bad call is refused with its cause, and no attribute can crash a rule."""

import contextlib
import random
import re

import numpy as np
import pytest

import shardwise as sw
from layouts import random_layout
from op_calls import calls_of, plan_of
from op_table import ALIKE, OPS, WITHOUT_INPUTS

MESH = sw.Mesh([2])


def t(*shape, dtype="float32"):
    return sw.TensorSpec(shape, MESH, dtype=dtype)


X, IDS, HEADS = t(4, 6), t(4, dtype="int64"), t(1, 3, 4, 2)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        ("add", [X, t(5)], {}, "x has d1=6 (dim 1) but y has d1=5"),
        ("add", [X, IDS], {}, "but y has"),
        ("bitwise_and", [X, X], {}, "x is float32, but must be bool or an integer type"),
        ("pow", [X], {}, "give y once"),
        ("pow", [IDS], {"y": 0.5}, "y has 0.5, which int64 does not hold"),
        ("clip", [X], {"min": 2, "max": 1}, "min must not be above max"),
        ("dropout", [X], {"p": 1.5}, "p is 1.5, but must be from 0 to 1"),
        ("topk", [X], {"k": 7}, "k is 7, but dim 1 of x has size 6"),
        ("cumsum", [t(4, dtype="bool")], {"dtype": "bool"}, "give a dtype such as int64"),
        ("one_hot", [IDS], {"num_classes": -1}, "a shape cannot depend on x's values"),
        ("pad", [t(1, 2, 3)], {"pad": [3, 0], "mode": "reflect"}, "cannot pad dim 2, of size 3"),
        ("take_along_axis", [X, t(3, 2, dtype="int64")], {"axis": 1}, "does not fit arr's [4, 6]"),
        ("index_put", [X, t(6), t(4, dtype="bool")], {}, "indices0 is bool, but must be int32"),
        ("conv2d", [HEADS, t(2, 2, 1, 1)], {}, "does not fit 3 channels in 1 groups"),
        ("conv2d", [HEADS, t(2, 3, 1, 3)], {}, "spans 3 elements of dim 3, where x has 2"),
        ("attention", [HEADS] * 3 + [t(3, 2)], {}, "attn_mask [3, 2] does not broadcast"),
        ("multiply", [t(4), IDS], {}, "give them one dtype"),
        ("divide", [IDS, IDS], {}, "x is int64, but must be float"),
        ("add_grad", [X], {"x_shape": [5], "y_shape": []}, "does not broadcast to [4, 6]"),
        ("where", [X, X, X], {}, "condition is float32, but must be bool"),
        ("scale", [IDS], {"scale": 0.5}, "cast to a float first"),
        ("cast", [X], {}, "dtype"),
        ("swiglu", [t(4, 5)], {}, "last dim must be even"),
        ("sum", [X], {"axis": 2}, "use -2 to 1"),
        ("sum", [X], {"axis": [1, -1]}, "names dim 1 twice"),
        ("max", [t(0, 3)], {"axis": 0}, "size 0"),
        ("reshape", [X], {"shape": [5, 5]}, "24 elements"),
        ("reshape", [X], {"shape": [-1, -1]}, "only one -1"),
        ("reshape", [X], {"shape": [-1, 5]}, "no one size for the -1"),
        ("reshape", [X], {"shape": [4, 6, 0]}, "copies dim 2"),
        ("transpose", [X], {"perm": [0]}, "each of 2 dims once"),
        ("transpose", [X], {"perm": [0, 0]}, "twice"),
        ("unsqueeze", [X], {"axis": list(range(40))}, "limit of 16"),
        ("broadcast_to", [X], {"shape": [6]}, "does not broadcast"),
        ("concat", [X, t(4, 5)], {}, "x1 has"),
        ("concat", [t()], {}, "names no dim"),
        ("split", [X], {"num_or_sections": 3}, "a count that divides it"),
        ("split", [X], {"num_or_sections": 2**40}, "use 1 to 1024"),
        ("slice", [X], {"axes": [0, 1], "starts": [0], "ends": [1]}, "one length"),
        ("einsum", [X], {"equation": "ij,jk"}, "has 2 operands"),
        ("einsum", [X], {"equation": "i"}, "x0 has 2 dims"),
        ("einsum", [X], {"equation": "i1"}, "only letters"),
        ("einsum", [X], {"equation": "ij->k"}, "letter 'k'"),
        ("einsum", [X, X], {"equation": "ij,jk"}, "j=6"),
        ("einsum_grad", [t()], {"equation": "ii", "x0_shape": [2, 2]}, "diagonal"),
        ("softmax", [t()], {}, "scalar"),
        ("layer_norm", [X, t(4)], {}, "weight has h=4"),
        ("embedding", [t(4), X], {}, "must be int32 or int64"),
        ("embedding", [IDS, X], {"padding_idx": 4}, "the table has 4 rows"),
        ("cross_entropy", [X, IDS], {"label_smoothing": 2}, "from 0 to 1"),
        ("cross_entropy", [X, IDS], {"reduction": "meen"}, "mean"),
        ("rope", [t(1, 3, 4, 5)], {}, "must be even"),
        ("attention", [X, X, X], {}, "[batch, seq, heads, head_dim]"),
        ("attention", [HEADS, t(1, 3, 3, 2), t(1, 3, 3, 2)], {}, "not a multiple of k's 3"),
    ],
)
def test_the_error_names_the_op_and_the_cause(op, inputs, attrs, message):
    with pytest.raises(ValueError, match=f"^{op}: .*{re.escape(message)}"):
        sw.infer_forward(op, inputs, attrs)


@pytest.mark.parametrize("index", [-1, 6])
@pytest.mark.parametrize("op", ["embedding", "cross_entropy"])
def test_an_index_outside_the_vocabulary_is_refused(op, index):
    arrays = [np.zeros([6, 6], "float32"), np.full(6, index)]
    arrays = arrays[::-1] if op == "embedding" else arrays
    for plan in sw.strategies(op, [t(*a.shape, dtype=a.dtype) for a in arrays]):
        with pytest.raises(ValueError, match=f"holds {index}, but must be from 0 to 5"):
            sw.run(plan, arrays)


LISTS = {
    "reshape": ["shape"],
    "broadcast_to": ["shape"],
    "transpose": ["perm"],
    "split": ["num_or_sections"],
    "slice": ["axes", "starts", "ends", "strides"],
    "tile": ["repeat_times"],
    "pad": ["pad"],
    "roll": ["shifts", "axis"],
    "conv2d": ["stride", "padding", "dilation"],
    "slice_grad": ["axes", "starts", "ends", "x_shape"],
    "add_grad": ["x_shape", "y_shape"],
    "sum_grad": ["axis", "x_shape"],
    "reshape_grad": ["x_shape"],
    "concat_grad": ["sections"],
    "split_grad": ["sections"],
    "embedding_grad": ["table_shape"],
} | {op: ["axis"] for op in ["squeeze", "unsqueeze", "sum", "max", "argmax", "any"]}


def blind_calls(op, draw):
    numbers = [0, 0, 1, 1, 1, 2, 2, 3, -1, -1, -2, 2**63 - 1, -(2**63)]
    for _ in range(40 if op in ALIKE else 200):
        shapes = [draw.choices([0, 1, 2, 2, 3], k=draw.randrange(5)) for _ in range(2)]
        inputs = [t(*draw.choice(shapes)) for _ in range(draw.choice([1, 1, 2, 2, 3, 4]))]
        length = draw.randrange(3)
        attrs = {name: draw.choices(numbers, k=length) for name in LISTS.get(op, [])}
        if op.startswith("einsum"):
            attrs["equation"] = "".join(draw.choices(["i", "j", "...", ",", "->"], k=4))
        yield inputs, attrs


def nearly_valid_calls(op, draw):
    """Valid calls in any layout, of which some then have one size changed."""
    for _ in range(20):
        call = draw.choice(calls_of(op, draw.choices([1, 2, 3], k=3), MESH))
        plan = plan_of(op, *call)
        inputs = list(plan.given)
        at = draw.randrange(len(inputs))
        if draw.random() < 0.5 and inputs[at] and (shape := list(inputs[at].shape)):
            shape[draw.randrange(len(shape))] = draw.randrange(4)
            inputs[at] = t(*shape, dtype=inputs[at].dtype)
        yield [random_layout(draw, spec, ["sum"]) for spec in inputs], plan.attrs


@pytest.mark.parametrize("op", [op for op in OPS if op not in WITHOUT_INPUTS])
def test_a_random_call_is_refused_or_right(op):
    draw = random.Random(op)
    checked = 0
    for inputs, attrs in [*blind_calls(op, draw), *nearly_valid_calls(op, draw)]:
        plan = None
        with contextlib.suppress(ValueError):
            plan = sw.infer_forward(op, inputs, attrs)
        if plan is not None and plan.memory_bytes is not None and plan.memory_bytes < 2**20:
            try:
                report = sw.verify(plan)
            except ValueError as error:
                assert "indexes a dim of size 0" in str(error)
                continue
            assert not report.failures, (inputs, attrs)
            checked += report.cases
    assert checked >= 5
