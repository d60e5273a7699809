"""Mistakes that other sharding systems have shipped, each on a small input."""

import numpy as np
import pytest

import shardwise as sw
from layouts import assert_verifies, moves, placements, specs_on

line = specs_on([2])
square = specs_on([2, 2])
four = specs_on([4])


def test_a_row_parallel_bias_counts_once():
    op, inputs = "fused_gemm_epilogue", [line([4, 6], "S(1)"), line([6, 3], "S(0)"), line([3], "R")]
    plan = sw.infer_forward(op, inputs)
    assert placements([plan.inputs["bias"], plan.outputs["out"]]) == ["P(sum)", "P(sum)"]
    assert (sw.run(plan, [np.ones((4, 6)), np.ones((6, 3)), [10] * 3]).outputs[0] == 16).all()
    assert not sw.check_claim(op, inputs, plan.outputs).ok
    assert not sw.check_claim(op, plan.inputs, plan.outputs, {"activation": "relu"}).ok


def test_two_reductions_on_one_tensor_are_refused():
    with pytest.raises(ValueError, match="do not commute"):
        square([4], "P(sum),P(max)")


def test_a_norm_over_a_split_dim_divides_by_the_global_width():
    inputs = [line([2, 8], "S(1)"), line([8], "S(0)")]
    plan = sw.infer_forward("rms_norm", inputs, {"epsilon": 0})
    assert placements(plan.outputs) == ["S(1)", "R", None]
    assert (sw.run(plan, [np.full((2, 8), 4), np.ones(8)]).outputs["out"] == 1).all()
    assert not sw.check_claim("rms_norm", inputs, plan.outputs).ok


def test_with_a_split_sequence_the_norms_weight_gradient_is_a_partial_sum():
    x = line([2, 4, 6], "S(1)")
    plan = sw.infer_forward("rms_norm_grad", [x, line([6], "R"), line([2, 4], "S(1)"), x])
    assert placements(plan.outputs[:2]) == ["S(1)", "P(sum)"]
    assert_verifies(plan)
    forward = sw.infer_forward("rms_norm", [x, line([6], "R")])
    assert sw.infer_grad(forward) == plan
    for wrong in ["R", "P(avg)"]:
        assert not sw.check_claim(plan.op, plan.inputs, {"weight_grad": line([6], wrong)}).ok


def test_a_reshard_reduces_every_partial_axis():
    plan = sw.reshard(square([4, 4], "P(sum),P(sum)"), square([4, 4], "S(0),R"))
    assert {axis for step in plan.steps for axis in step.axes} == {0, 1}
    assert_verifies(plan)


def test_a_gather_follows_the_order_of_the_axes_on_a_dim():
    source = sw.TensorSpec([8, 2], sw.Mesh([2, 2]), [[1, 0], []])
    assert [source.local_slices(rank)[0].start for rank in range(4)] == [0, 4, 2, 6]
    values = np.arange(16).reshape(8, 2)
    for shard in sw.run(sw.reshard(source, square([8, 2])), [values]).shards[0]:
        np.testing.assert_array_equal(shard, values)


def test_a_negative_dim_counts_from_the_end():
    assert line([1, 4], "S(-1)") == line([1, 4], "S(1)")
    plan = sw.reshard(line([1, 4], "S(-1)"), line([1, 4], "R"))
    assert moves(plan) == [("all_gather", "x")]
    assert [s.tolist() for s in sw.run(plan, [[[1, 2, 3, 4]]]).shards[0]] == [[[1, 2, 3, 4]]] * 2


def test_a_running_sum_moves_one_total_a_rank():
    plan = sw.infer_forward(
        "cumsum", [four([2, 16], "S(1)", "int32")], {"axis": -1, "dtype": "int32"}
    )
    assert (placements(plan.outputs), plan.comm_bytes) == (["S(1)"], 24)
    x = np.arange(32, dtype="int32").reshape(2, 16)
    np.testing.assert_array_equal(sw.run(plan, [x]).outputs[0], x.cumsum(1, "int32"), strict=True)


def test_the_top_k_of_a_split_vocabulary_moves_k_a_rank():
    plan = sw.infer_forward("topk", [four([2, 256], "S(1)")], {"k": 4, "axis": -1})
    assert plan.comm_bytes == 288
    x = np.random.default_rng(0).normal(size=(2, 256)).astype("float32")
    np.testing.assert_array_equal(sw.run(plan, [x]).outputs["indices"], np.argsort(-x)[:, :4])
    assert sw.infer_grad(plan).comm_bytes == 0


def test_each_rank_writes_its_own_rows():
    inputs = [four([8, 4], "S(0)"), four([8, 2], "S(0)", "int64"), four([8, 2], "S(0)")]
    plan = sw.infer_forward("put_along_axis", inputs, {"axis": 1, "reduce": "assign"})
    assert (placements(plan.outputs), plan.comm_bytes) == (["S(0)"], 0)
    assert_verifies(plan)


def test_a_masks_rows_are_split_with_the_queries():
    heads, mask = four([1, 14, 2, 4], "S(1)"), four([1, 1, 14, 14], "S(2)")
    plan = sw.infer_forward("attention", [heads, heads, heads, mask])
    assert placements([plan.inputs["attn_mask"], plan.outputs["out"]]) == ["S(2)", "S(1)"]
    documents = np.arange(14) // 5
    hidden = np.where(documents[:, None] == documents, 0, -np.inf)[None, None]
    v = np.broadcast_to(documents[:, None, None], heads.shape)
    np.testing.assert_allclose(sw.run(plan, [v, v, v, hidden]).outputs[0], v, rtol=1e-6)


def test_dropout_draws_one_mask_in_every_layout():
    masks = []
    for layout in ["S(0),R", "R,R", "S(1),S(0)"]:
        plan = sw.infer_forward("dropout", [square([4, 8], layout)], {"p": 0.5, "seed": 7})
        assert plan.comm_bytes == 0
        masks.append(sw.run(plan, [np.ones((4, 8))]).outputs[0].tolist())
    assert masks[0] == masks[1] == masks[2]
    assert masks[0][:2] != masks[0][2:]
