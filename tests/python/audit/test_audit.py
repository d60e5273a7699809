"""The audit command on the installed frameworks, and the call for rule authors."""

import contextlib
import json
import runpy
import sys

import numpy as np
import pytest

import shardwise as sw
from commands import ROOT
from launchers import launch
from op_table import FORWARD_OPS
from shardwise._audit.calls import CALLS
from shardwise._audit.framework import Framework
from shardwise._audit.judge import Question, judge
from shardwise._cli import main
from shardwise._core import facts, own_name

EXAMPLE = runpy.run_path(str(ROOT / "examples/audit_my_rule.py"))


def audit(capsys, command):
    status = main(["audit", *command.split(), "--json"])
    return status, json.loads(capsys.readouterr().out)


def ops_with(verdict, report):
    return {case["op"] for case in report["cases"] if case["verdict"] == verdict}


def assert_we_move_no_more(report):
    compared = [case for case in report["cases"] if "comm_bytes" in case]
    assert len(compared) > 100
    assert [case for case in compared if case["shardwise_bytes"] > case["comm_bytes"]] == []


def test_paddle_is_asked_about_every_shared_op_and_its_faults_are_found(capsys):
    status, report = audit(capsys, "paddle --mesh 2 --cases 6")
    assert status == 1
    assert sum(report["counts"].values()) == len(report["cases"])
    assert {"fused_gemm_epilogue", "max", "swiglu", "concat"} <= ops_with("wrong", report)
    assert not {"relu", "add", "rms_norm", "embedding", "reshape"} & ops_with("wrong", report)
    assert {"embedding", "cross_entropy"} <= ops_with("unjudged", report)
    assert "rms_norm" in ops_with("wasteful", report)
    never_right = {case["op"] for case in report["cases"]} - ops_with("right", report)
    assert never_right <= {"fused_linear_param_grad_add"}
    assert_we_move_no_more(report)

    example = next(e for e in report["examples"] if (e["op"], e["direction"]) == ("max", "forward"))
    assert example["given"][0]["shape"] == [1, 2]
    values = np.ravel(example["shards"])
    assert (example["expected"], example["actual"]) == pytest.approx((values.max(), values.sum()))


def test_dtensor_is_right_and_we_move_no_more(capsys):
    ops = "matmul,fused_gemm_epilogue,rms_norm,rms_norm_grad,mean,embedding,attention,concat"
    status, report = audit(capsys, f"torch --op {ops} --mesh 2 --mesh 2x2 --cases 8")
    assert (status, report["counts"]["wrong"], report["examples"]) == (0, 0, [])
    assert ops_with("right", report) == set(ops.split(","))
    assert "rms_norm" in ops_with("wasteful", report)
    assert "embedding" in ops_with("unjudged", report)
    assert_we_move_no_more(report)


def test_dtensor_carries_a_partial_through_ops_that_swallow_nan(capsys, tmp_path):
    status, report = audit(capsys, "torch --op nansum,fmax,fmin,gather,thresholded_relu --mesh 2")
    assert (status, ops_with("wrong", report)) == (1, {"nansum", "fmax"})
    assert_we_move_no_more(report)
    outcome = launch(
        "torch", 2, [sys.executable, ROOT / "tests/python/audit/torch_on_ranks.py"], tmp_path
    )
    assert outcome.status == 0, outcome.output
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["nansum"] == [[0, 4], [0, 4]]
    assert [1, 4] in found["fmax"]


def test_every_op_that_a_framework_has_a_rule_for_is_asked_about():
    from paddle.framework import core

    from shardwise._audit import paddle_rules, torch_rules

    def asked(rules):
        return {own_name(call.op) for call in CALLS if rules.directions(call)}

    in_paddle = {
        own_name(op)
        for op in sw.ops()
        if any(map(core.contains_spmd_rule, [op, *facts(op)[3]])) and not op.endswith("_grad")
    }
    # Python cannot pass this rule its int64 attributes.
    assert in_paddle - asked(paddle_rules) == {"moe_gate_dispatch"}
    assert set(filter(torch_rules._with_rule, FORWARD_OPS)) <= asked(torch_rules)


def test_the_table_has_a_row_for_each_op_and_shows_the_examples(capsys):
    assert main(["audit", "paddle", "--op", "swiglu", "--mesh", "2"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[2:5]] == ["op", "swiglu", "total"]
    assert "  claim  float32[1, 4] S(1) -> float32[1, 2] S(1)" in lines


def test_a_rule_that_crashes_costs_one_case():
    x = sw.TensorSpec([4, 4], sw.Mesh([2]))
    with contextlib.closing(Framework("paddle")) as paddle:
        # Paddle reads a missing operand through a null pointer.
        crashed = judge(paddle.ask, Question("add", {}, "forward", [x], [x]), 0)
        assert (crashed.verdict, "crashed" in crashed.reason) == ("refused", True)
        assert judge(paddle.ask, Question("relu", {}, "forward", [x], [x]), 0).verdict == "right"
        with pytest.raises(ValueError, match="no op 'matmull'; use one of abs"):
            paddle.audit(["matmull"], [x.mesh], 1, 0)


@pytest.mark.parametrize("arguments", ["jax", "torch --mesh 16x16", "torch --cases 0"])
def test_bad_arguments_exit_with_2(arguments, capsys):
    assert main(["audit", *arguments.split()]) == 2
    assert capsys.readouterr().err.startswith("shardwise: ")


@pytest.mark.parametrize("op", [EXAMPLE["linear"], "fused_gemm_epilogue"])
def test_the_example_catches_a_bias_counted_on_every_rank(op):
    assert sw.audit_rule(EXAMPLE["careful_rule"], op, EXAMPLE["SHAPES"]).ok
    found = sw.audit_rule(EXAMPLE["careless_rule"], op, EXAMPLE["SHAPES"])
    assert not found
    (example,) = found.examples
    assert [spec.shape for spec in example.given] == [(1, 2), (2, 1), (1,)]
    (bias,) = example.shards[1][2]
    assert example.failure.actual - example.failure.expected == pytest.approx(bias, abs=1e-6)
    assert "expected" in str(found)


def test_a_rule_that_gathers_is_wasteful_with_both_byte_counts():
    def gather(x):
        whole = sw.TensorSpec(x.shape, x.mesh)
        return whole, whole

    found = sw.audit_rule(gather, "relu", [[4, 4]], mesh=[2], reductions=())
    assert found.counts == {"right": 1, "wasteful": 2, "wrong": 0, "refused": 0, "unjudged": 0}
    assert {(c.comm_bytes, c.shardwise_bytes) for c in found.cases} == {(0, 0), (32, 0)}


def test_a_rule_that_only_refuses_does_not_pass():
    found = sw.audit_rule(lambda x: 1 / 0, np.tanh, [[4]], mesh=[2])
    assert not found.ok
    assert found.counts["refused"] == 3
    assert "ZeroDivisionError" in str(found)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x: x, r"must return \(inputs, outputs\)"),
        (lambda x: ([x], ["S(0)"]), "output 0 must be a TensorSpec or a DistAttr"),
        (lambda x: ([x, x], [x]), "claims 2 inputs, but the op has 1"),
        (None, "rule must be a function"),
    ],
)
def test_a_malformed_answer_is_an_error(rule, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sw.audit_rule(rule, "relu", [[4]])
