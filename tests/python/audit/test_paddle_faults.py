"""The faults that docs/audit.md reports of Paddle, each shown on the installed package."""

import json
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle.framework import core

import shardwise as sw
from launchers import launch
from layouts import placements, specs_on

spec = specs_on([2])


def theirs(ours):
    return core.DistTensorSpec(list(ours.shape), sw.to_paddle(ours.dist_attr))


def forward(name, inputs, *attrs):
    return core.get_phi_spmd_rule(name).infer_forward(*map(theirs, inputs), *attrs)


def claimed(attrs, specs):
    return [sw.from_framework(a, shape=s.shape) for a, s in zip(attrs, specs, strict=False)]


def test_the_activation_is_applied_to_each_summand():
    given = [spec([1, 2], "S(1)"), spec([2, 1], "S(0)"), spec([1])]
    needed, made = forward("fused_gemm_epilogue", given, False, False, "relu")
    claim = claimed(needed, given), claimed(made, [spec([1, 1])])
    assert placements(claim[1]) == ["P(sum)"]
    assert sw.check_claim("fused_gemm_epilogue", *claim).ok
    assert sw.check_claim("fused_gemm_epilogue", *claim, {"activation": "relu"}).failures


def test_reserve_space_gets_no_dims_mapping():
    given = [spec([4, 2], "S(0)"), spec([2, 2]), spec([2])]
    _, (out, reserve_space) = forward("fused_gemm_epilogue", given, False, False)
    assert (out.dims_mapping, reserve_space.dims_mapping) == ([0, -1], [])


def test_reverse_matmul_keeps_a_partial_output_with_k_whole():
    given = [spec([2, 2]), spec([2, 2]), spec([2, 2], "P(sum)")]
    needed, made = core.get_phi_spmd_rule("matmul").infer_backward(
        *map(theirs, given), False, False
    )
    failure = sw.check_claim("matmul", claimed(needed, given), claimed(made, given)).failures[0]
    assert failure.actual == 2 * failure.expected


@pytest.mark.parametrize(("op", "out"), [("matmul", "R"), ("fused_gemm_epilogue", "P(sum)")])
def test_a_split_k_of_size_1_stays_partial_only_in_the_fused_op(op, out):
    given = [spec([2, 1], "S(1)"), spec([1, 2], "S(0)"), spec([2])][: 2 + (op != "matmul")]
    needed, made = forward(op, given, False, False)
    inputs, outputs = claimed(needed, given), claimed(made, [spec([2, 2])])
    assert placements([*inputs[:2], *outputs]) == ["R", "R", out]
    assert sw.check_claim(op, inputs, outputs).ok == (out == "R")


@pytest.mark.parametrize("op", ["max", "min", "prod"])
def test_the_registered_reductions_give_partial_sums(op):
    _, made = forward(op, [spec([2, 4], "S(1)")], [1], False)
    assert sw.from_framework(made[0]).placements == ("P(sum)",)


def test_five_over_four_ranks_fails_on_the_last(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "3")
    with pytest.raises(ValueError, match="'start' is 6"):
        dist.shard_tensor(paddle.ones([5]), dist.ProcessMesh([0, 1, 2, 3]), [dist.Shard(0)])


def test_what_eager_paddle_computes_on_two_ranks(tmp_path):
    script = Path(__file__).with_name("paddle_on_ranks.py")
    outcome = launch("paddle", 2, [script], tmp_path, PADDLE_DISTRI_BACKEND="gloo")
    assert outcome.status == 0, outcome.output
    found = json.loads((tmp_path / "rank1.json").read_text())
    right = {name for name, (expected, actual) in found.items() if expected == actual}
    # Eager mode has other rules for these than the registered ones.
    assert right == {"max", "min", "prod", "all"}
    assert found["concat"] == [[[6, 6]], [[0, 0]]]
    assert found["mean"] == [[3], [3.75]]
    assert [found[f"to P({kind})"][1] for kind in ("max", "min", "prod")] == [[0]] * 3
    # One rank's rows, called replicated.
    assert [len(rows) for rows in found["softmax"]] == [3, 1]


def stands_for(shards, placements, whole):
    spec = sw.TensorSpec.from_placements(np.shape(whole), sw.Mesh([2, 2]), placements)
    if spec.partial:
        shards = [(np.mean if spec.reduce == "avg" else np.sum)(shards[:2], 0)]
    wanted = [np.asarray(whole)[spec.local_slices(rank)] for rank in range(len(shards))]
    pairs = zip(shards, wanted, strict=True)
    return all(np.shape(a) == np.shape(b) and np.allclose(a, b) for a, b in pairs)


def test_what_eager_paddle_holds_on_four_ranks(tmp_path):
    script = Path(__file__).with_name("paddle_shards.py")
    outcome = launch("paddle", 4, [script], tmp_path, PADDLE_DISTRI_BACKEND="gloo")
    assert outcome.status == 0, outcome.output
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(4)]
    raised = {op for op, run in ranks[0].items() if "shape of scale" in run.get("error", "")}
    assert raised == {"batch_norm", "instance_norm"}
    right = {
        op
        for op, run in ranks[0].items()
        if op not in raised
        and stands_for([rank[op]["held"] for rank in ranks], run["placements"], run["expected"])
    }
    # Eager mode has other rules for these than the registered ones, or none.
    assert right == {"amax", "amin", "frobenius_norm", "strided_slice", "gather"}
    assert [rank["p_norm"]["held"] for rank in ranks[:2]] == [[pytest.approx(5**0.5)], [5]]
    assert [rank["unbind"]["held"] for rank in ranks[:2]] == [[1, 3], [0, 0]]
