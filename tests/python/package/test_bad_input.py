import re

import numpy as np
import pytest

import shardwise as sw
from layouts import specs_on
from shardwise import Mesh, TensorSpec, infer_backward, infer_forward, infer_grad

MESH = Mesh({"dp": 2, "tp": 4})
spec = specs_on({"dp": 2, "tp": 4})
X, Y, OUT = spec([8, 32]), spec([32, 48]), spec([8, 48])
LINEAR = "fused_gemm_epilogue"
PLAN = infer_forward("matmul", [X, Y])
WIDE = specs_on([2] * 8)([4, 4])


def reshard_of(mesh, shape, placements, dtype="float32"):
    make = specs_on(mesh, dtype)
    return sw.reshard(make(shape, placements), make(shape))


BAD_VALUES = {
    "1 to 8 axes, not 0": lambda: Mesh([]),
    "1 to 8 axes, not 9": lambda: Mesh([2] * 9),
    "mesh axis 1 has size -4": lambda: Mesh([2, -4]),
    "past the limit of 1048576 devices": lambda: Mesh([2**40, 2**40]),
    "two mesh axes are named 'a'": lambda: Mesh([2, 2], ["a", "a"]),
    "process id 1 appears twice": lambda: Mesh([2], process_ids=[1, 1]),
    "has 2 devices but 3 process ids": lambda: Mesh([2], process_ids=[0, 1, 2]),
    "dim 0 of shape [-2, 4] is negative": lambda: spec([-2, 4]),
    "size in bytes overflows 64 bits": lambda: spec([2**40, 2**40]),
    "which overflows 64 bits": lambda: spec([2**64]),
    "at most 16 dims, not 300": lambda: spec([1] * 300),
    "has 2 dims, but its dims_mapping has 1": lambda: TensorSpec([4, 4], MESH, [0]),
    "tp is used twice, by dim 0 and by dim 1": lambda: TensorSpec([4, 4], MESH, ["tp", 1]),
    "by dim 0 and by the partial state": lambda: TensorSpec([4], MESH, [0], partial=[0]),
    "is mesh axis 2, but mesh dp=2,tp=4 has axes 0 to 1": lambda: TensorSpec([4], MESH, [2]),
    "unknown mesh axis 'tpp'; did you mean 'tp'?": lambda: TensorSpec([4], MESH, ["tpp"]),
    "did you mean 'float32'?": lambda: TensorSpec([4], MESH, dtype="flaot32"),
    "unknown reduction 'xor'": lambda: spec([4], "P(xor),R"),
    "give one placement for each axis": lambda: spec([4], "S(0)"),
    "S(1) names no dim": lambda: spec([4], "S(1),R"),
    "cannot read the placement": lambda: spec([4], "S(,R),R"),
    "has no rank 8; use 0 to 7": lambda: X.local_shape(8),
    "unknown op 'matmull'; did you mean 'matmul'?": lambda: infer_forward("matmull", [X, Y]),
    r"unknown op '\x1b[2J'": lambda: infer_forward("\x1b[2J", [X, Y]),
    "matmul: x has k=32 (dim 1) but y has k=48 (dim 0); did you mean trans_y=True?": lambda: (
        infer_forward("matmul", [X, spec([48, 32])])
    ),
    "x has b=2 (dim 0) but y has b=3": lambda: infer_forward(
        "matmul", [spec([2, 4, 4]), spec([3, 4, 4])]
    ),
    "matmul: x is a scalar": lambda: infer_forward("matmul", [spec([]), Y]),
    "matmul: input y is missing": lambda: infer_forward("matmul", [X]),
    "takes at most 2 inputs": lambda: infer_forward("matmul", [X, Y, Y]),
    "unknown input 'w'": lambda: infer_forward("matmul", {"x": X, "w": Y}),
    "x is on mesh dp=2,tp=4 but y is on mesh 8": lambda: infer_forward(
        "matmul", [X, specs_on([8])([32, 48])]
    ),
    "x is float32 but y is float16": lambda: infer_forward(
        "matmul", [X, TensorSpec([32, 48], MESH, dtype="float16")]
    ),
    "matmul: out: float32[1099511627776, 1099511627776] is too large": lambda: infer_forward(
        "matmul", [spec([2**40, 1]), spec([1, 2**40])]
    ),
    "unknown attribute 'trans_z'; did you mean": lambda: infer_forward(
        "matmul", [X, Y], {"trans_z": True}
    ),
    "unknown op 'mode'; use one of": lambda: infer_forward("mode", [X]),
    "did you mean 'gelu'?": lambda: infer_forward(LINEAR, [X, Y], {"activation": "gleu"}),
    "y has shape [2, 32, 48], but must be a matrix": lambda: infer_forward(
        LINEAR, [X, spec([2, 32, 48])]
    ),
    "bias has shape [1, 48], but must have 1 dim": lambda: infer_forward(
        LINEAR, [X, Y, spec([1, 48])]
    ),
    "begin_norm_axis=2 names no dim": lambda: infer_forward("rms_norm", X, {"begin_norm_axis": 2}),
    "names no dim of a tensor with 0 dims": lambda: infer_forward("rms_norm", spec([])),
    "epsilon is -1": lambda: infer_forward("rms_norm", X, {"epsilon": -1}),
    "it must be finite": lambda: infer_forward("rms_norm", X, {"epsilon": float("nan")}),
    "output out is given as float32[8, 32]": lambda: infer_forward("matmul", [X, Y], outputs=X),
    "reserve_space does not exist": lambda: infer_forward(LINEAR, [X, Y], outputs=[OUT, OUT]),
    "unknown choice 'q'": lambda: infer_forward("matmul", [X, Y], strategy="m/q"),
    "take an id from strategies()": lambda: infer_forward("matmul", [X, Y], strategy="m/k;m=1"),
    "needs the layout of an output": lambda: infer_backward("matmul", [X, Y], [None]),
    "matmul_grad has no gradient op": lambda: infer_grad(infer_grad(PLAN)),
    "run the forward op with reserve=True": lambda: infer_grad(
        infer_forward(LINEAR, [X, Y], {"activation": "relu", "reserve": False})
    ),
    "more strategies than the limit": lambda: sw.strategies("matmul", [WIDE, WIDE]),
    "a reshard changes only the layout": lambda: sw.reshard(X, Y),
    "give one of each for every axis": lambda: sw.reshard(X, X, cost=sw.CostModel([0], [1])),
    "bandwidth of mesh axis tp is 0": lambda: sw.reshard(X, X, cost=sw.CostModel([0, 0], [1, 0])),
    "matmul: the array for y has shape [48, 32], but the plan has [32, 48]": lambda: sw.run(
        PLAN, [np.ones((8, 32)), np.ones((48, 32))]
    ),
    "the array for y is missing": lambda: sw.run(PLAN, [np.ones((8, 32))]),
    "the array for x is float64, but the plan has float32": lambda: sw.run(
        PLAN, [np.full((8, 32), 0.1), np.ones((32, 48))]
    ),
    "did you mean 'host'?": lambda: sw.verify(PLAN, device="hots"),
    "ids indexes a dim of size 0": lambda: sw.verify(
        infer_forward("embedding", [TensorSpec([3], MESH, dtype="int64"), spec([0, 6])])
    ),
    "seed is -1": lambda: sw.verify(PLAN, seed=-1),
    "P(any) runs only on bool": lambda: sw.verify(reshard_of([2], [4], "P(any)")),
    "P(avg) runs only on floats": lambda: sw.verify(reshard_of([2], [4], "P(avg)", "int32")),
    "past the limit of 4096 that can be run": lambda: sw.verify(reshard_of([8192], [4], "S(0)")),
    "GiB of memory": lambda: sw.verify(reshard_of([2], [2**50], "S(0)")),
}

BAD_TYPES = {
    "shape must be a list, not 8": lambda: Mesh(8),
    "must be an integer, not 2.5": lambda: spec([2.5]),
    "must be an integer, not True": lambda: spec([True]),
    "mesh must be a Mesh": lambda: TensorSpec([4], [2, 4]),
    "dims_mapping must be a list, not 'dp'": lambda: TensorSpec([4], MESH, "dp"),
    "op must be a string": lambda: infer_forward(None, [X, Y]),
    "matmul: input y must be a TensorSpec": lambda: infer_forward("matmul", [X, np.ones(3)]),
    "attrs must be a dict": lambda: infer_forward("matmul", [X, Y], ["trans_x"]),
    "trans_x must be True or False, not 'no'": lambda: infer_forward(
        "matmul", [X, Y], {"trans_x": "no"}
    ),
    "plan must be a Plan": lambda: infer_grad("matmul"),
    "must hold real numbers": lambda: sw.run(PLAN, ["x", "y"]),
    "op must be a name or a function": lambda: sw.check_claim(3, X, X),
}


@pytest.mark.parametrize("message", [*BAD_VALUES, *BAD_TYPES])
def test_bad_input_gets_an_error_that_names_the_cause(message):
    with pytest.raises(TypeError if message in BAD_TYPES else ValueError, match=re.escape(message)):
        (BAD_VALUES | BAD_TYPES)[message]()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sw.infer_forward("relu", [], ouputs=1), "unknown keyword 'ouputs'; did you mean"),
        (lambda: sw.infer_forward("relu"), "infer_forward: needs the argument inputs"),
        (lambda: sw.infer_forward("relu", [], op="relu"), "got op both by position and by keyword"),
        (lambda: sw.infer_forward("relu", [], {}, None), "at most 3 arguments by position, not 4"),
        (lambda: sw.Mesh([2], name=["a"]), "Mesh: unknown keyword 'name'; did you mean 'names'"),
        (lambda: sw.Graph().output(x=1), "output: takes no keyword"),
        (lambda: sw.Graph().input("x", [2], gard=True), "input: unknown keyword 'gard'"),
        (lambda: sw.TensorSpec.from_placements([2], mseh=1), "unknown keyword 'mseh'"),
        (lambda: sw.strategies("relu", [], even_only="x"), "an argument has the wrong type"),
        (lambda: sw.ops(**{"\ud800": 1}), "ops: takes no keyword"),
    ],
)
def test_arguments_that_do_not_fit_get_one_plain_line(call, message):
    with pytest.raises(TypeError, match=message) as raised:
        call()
    assert "\n" not in str(raised.value)
