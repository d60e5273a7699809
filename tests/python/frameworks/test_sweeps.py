"""Real Paddle and real PyTorch, on the CPU, against the float64 references."""

import numpy as np
import pytest

import shardwise as sw
from effort import THOROUGH
from frameworks import DEVICES, FLOATS, SIX_OPS, spec, sweep
from op_calls import calls_of, plan_of
from op_table import COSTLY, OPS, usual_dtype

COLLECTIVES = {"all_gather", "reduce_scatter", "all_reduce", "all_to_all", "permute", "exchange"}


def assert_ran_cleanly(report):
    assert report.ok, report
    assert report.skipped == 0, report
    assert report.coverage["fallbacks"] == {}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("device", DEVICES)
def test_the_six_ops_pass_in_each_float(device, dtype):
    for op in SIX_OPS:
        assert_ran_cleanly(sweep(op, device, dtype=dtype))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("device", DEVICES)
def test_products_of_integers_are_exact(device, dtype):
    for op in SIX_OPS[:4]:
        report = sweep(op, device, dtype=dtype)
        assert_ran_cleanly(report)
        assert report.max_error == 0


@pytest.mark.parametrize("device", DEVICES)
def test_what_the_frameworks_own_kernels_get_wrong_comes_out_right(device):
    def run(op, dtype, *values, **attrs):
        inputs = [spec([1, 1], [1], "R", dtype)] * len(values)
        plan = sw.infer_forward(op, inputs, attrs)
        return (
            sw.run(plan, [np.array([[v]], dtype) for v in values], device=device).outputs[0].item()
        )

    assert run("exp", "float16", -59.0) == 0
    assert run("sqrt", "float32", np.inf) == np.inf
    assert run("exp", "float32", -200) == 0 == run("exp", "float64", -800)
    assert not run("equal", "float32", 1e-9, 2e-9)
    assert run("remainder", "float32", 1.0, 0.1) == np.float32(1) % np.float32(0.1)
    if "int64" in sw.Device(device).dtypes:
        assert run("matmul", "int64", 2**40 + 1, 3) == 3 * 2**40 + 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_sweep_of_two_axes_runs_every_collective(device):
    report = sweep("rms_norm", device, mesh=[2, 2])
    assert_ran_cleanly(report)
    assert set(report.coverage["collectives"]) == COLLECTIVES


@pytest.mark.parametrize("device", DEVICES)
def test_aligned_and_model_sized_shapes_pass(device):
    assert_ran_cleanly(sweep("fused_gemm_epilogue", device, shapes="aligned"))
    assert_ran_cleanly(sweep("rms_norm", device, shapes="model", dtype="bfloat16"))


@pytest.mark.parametrize("device", DEVICES)
def test_every_reduction_in_every_dtype(device):
    numeric = ("sum", "max", "min", "prod")
    cases = [(d, r) for d in FLOATS for r in (*numeric, "avg")]
    cases += [(d, r) for d in ("int32", "int64") for r in numeric]
    cases += [("bool", r) for r in ("any", "all", "max", "min")]
    for dtype, reduction in cases:
        partial = spec([5, 3], [3], f"P({reduction})", dtype)
        split = spec([5, 3], [3], "S(1)", dtype)
        assert_ran_cleanly(sw.verify(sw.reshard(partial, split), device=device))
        assert_ran_cleanly(sw.verify(sw.reshard(split, partial), device=device))


@pytest.mark.parametrize("device", DEVICES)
def test_nan_passes_through_relu(device):
    plan = sw.infer_forward(
        "fused_gemm_epilogue",
        [spec([3, 1], [2], "S(0)"), spec([1, 1], [2], "R")],
        {"activation": "relu"},
    )
    out = sw.run(plan, [[[np.nan], [-1], [2]], [[1]]], device=device).outputs[0]
    np.testing.assert_array_equal(out, [[np.nan], [0], [2]])


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_leaves_the_callers_arrays_alone_and_counts_the_hosts_bytes(device):
    plan = sw.reshard(spec([5, 7], [2, 2], "S(0),P"), spec([5, 7], [2, 2], "P(max),S(1)"))
    array = np.arange(35, dtype=np.float32).reshape(5, 7)
    result, host = sw.run(plan, [array], device=device), sw.run(plan, [array])
    np.testing.assert_array_equal(array, np.arange(35).reshape(5, 7))
    np.testing.assert_array_equal(result.outputs[0], array)
    assert result.received_bytes == host.received_bytes


@pytest.mark.parametrize("op", [op for op in OPS if op not in SIX_OPS])
@pytest.mark.parametrize("device", DEVICES)
def test_every_other_op_passes(device, op):
    dtype = usual_dtype(op, "float32" if device.startswith("paddle") else "bfloat16")
    if op in COSTLY and not THOROUGH:
        plan = plan_of(op, *calls_of(op, (3, 5, 7), sw.Mesh([2]), dtype)[0])
        for one in sw.strategies(op, plan.given, plan.attrs)[:1]:
            assert_ran_cleanly(sw.verify(one, device=device))
    else:
        assert_ran_cleanly(sweep(op, device, dtype=dtype))


@pytest.mark.parametrize("device", DEVICES)
def test_a_cast_to_an_integer_clamps_as_on_the_host(device):
    values = np.array([np.nan, np.inf, -np.inf, 3e9, -2.7, 2.7, 1e19], np.float32)
    for dtype in ("int32", "int64", "bool"):
        plan = sw.infer_forward("cast", [spec([7], [2], "S(0)")], {"dtype": dtype})
        np.testing.assert_array_equal(
            sw.run(plan, [values], device=device).outputs[0], sw.run(plan, [values]).outputs[0]
        )


@pytest.mark.parametrize("device", DEVICES)
def test_an_id_out_of_range_never_reaches_the_framework(device):
    plan = sw.infer_forward("embedding", [spec([2], [2], "R", "int64"), spec([5, 3], [2], "S(0)")])
    with pytest.raises(ValueError, match="ids holds 5, but must be from 0 to 4"):
        sw.run(plan, [[0, 5], np.ones([5, 3])], device=device)
