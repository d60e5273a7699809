"""The device "xpu" under card_model.py: a model of a node's rules, and no run on a card."""

import contextlib
import math
import os
import re
import shlex

import numpy as np
import pytest

import shardwise as sw
from commands import ROOT
from effort import THOROUGH
from frameworks import FUSED_OPS, SIX_OPS, spec, sweep
from peer_cases import cases
from shardwise._arrays import numpy_dtype
from shardwise._cli import main, sweeps

PRECISE = {"XPU_PADDLE_FC_FLOAT", "XPU_PADDLE_FC_LOCAL_INT16"}


def runs_of(dtype, cards):
    """Each strategy of each call that is compared with PyTorch, and of its gradient."""
    mesh = sw.Mesh([cards])
    for op, arrays, attrs in cases():
        specs = [
            None
            if a is None
            else sw.TensorSpec(a.shape, mesh, dtype=dtype if a.dtype == "float64" else a.dtype)
            for a in arrays
        ]
        if attrs.get("dtype") == "float64":
            attrs = attrs | {"dtype": dtype}
        try:
            plans = sw.strategies(op, specs, attrs, partial_inputs=False, mesh=mesh)
        except ValueError as error:
            # The statistics and the optimizers' state of a half type are float32.
            assert dtype == "int64" or ("16" in dtype and "must be float32" in str(error)), error
            continue
        with contextlib.suppress(ValueError):  # It has none.
            grad = sw.infer_grad(plans[0])
            plans += sw.strategies(grad.op, grad.given, grad.attrs, partial_inputs=False)
        yield from plans


@pytest.mark.parametrize(
    ("generation", "dtype", "strides", "cards"),
    [
        ("KL3", "float32", False, range(8 if THOROUGH else 3)),
        ("KL3", "bfloat16", True, [5, 2]),
        ("KL3", "int64", False, [5, 2]),
        ("KL2", "float16", False, [5, 2]),
    ],
)
def test_every_op_keeps_to_its_card_and_to_the_op_list(
    card_model, generation, dtype, strides, cards
):
    model = card_model(generation)
    device = sw.Device("xpu", cards=list(cards), use_stride_kernel=strides)
    ran, refused = set(), set()
    for plan in runs_of(dtype, len(cards)):
        ones = [s and np.ones(s.shape, numpy_dtype(s.dtype)) for s in plan.given]
        if "boxes_num" in plan.given.names:
            ones[plan.given.names.index("boxes_num")][0] = 2  # There are 4 boxes in 3 images.
        try:
            sw.run(plan, ones, device=device)
        except RuntimeError as error:
            assert "has no kernel" in str(error) or str(error).endswith("has no int8")
            refused.add("int8" if str(error).endswith(" int8") else plan.op)
        else:
            ran.update(step.kernel for step in plan.steps if step.kind == "kernel")
    assert not model.faults
    assert set(model.calls) == set(cards)
    if dtype == "float32":
        # So a kernel that no call reaches fails here.
        assert ran - {"contract", "reshape", "slice", "place"} == set(sw._core.body_names())
        assert refused == {"int8", "bitwise_and", "bitwise_or", "bitwise_xor"}  # Of integers.
    assert len(ran) > 20


@pytest.mark.parametrize("op", SIX_OPS)
def test_the_core_ops_pass_on_the_model(card_model, op):
    model = card_model()
    assert sweep(op, sw.Device("xpu", cards=[5, 2]), dtype="bfloat16", shapes="aligned").ok
    assert not model.faults


@pytest.mark.parametrize("strides", [False, True])
@pytest.mark.parametrize("generation", ["KL2", "KL3"])
def test_reshards_over_eight_cards_keep_the_rules(card_model, generation, strides):
    model = card_model(generation)
    device = sw.Device("xpu", use_stride_kernel=strides)
    kinds = set()
    reductions = {"float32": "avg", "float16": "max", "int64": "min", "int32": "prod"}
    for dtype, reduce in (reductions | {"bool": "any"}).items():
        p = f"P({reduce})"
        moves = [(f"{p},{p}", "R,R"), (f"R,{p}", "R,S(1)"), ("R,S(0)", "R,S(1)")]
        moves += [("S(0),S(1)", "S(1),S(0)"), ("S(0),S(1)", "R,R"), ("R,S(0)", f"R,{p}")]
        moves += [("S(0),S(0)", "S(0,order=1),S(0,order=0)")]
        for ends in moves:
            plan = sw.reshard(*(spec([8, 9], [2, 4], end, dtype) for end in ends))
            report = sw.verify(plan, device=device)
            assert report.ok, report
            kinds.update(report.coverage["collectives"])
    assert not model.faults
    assert len(model.calls) == 8
    assert len(kinds) == 6


def test_the_model_sees_a_guard_that_does_not_switch_cards(card_model):
    model = card_model()
    model.empty_switches = False
    assert sw.verify(sw.reshard(spec([8], [4], "S(0)"), spec([8], [4], "R")), device="xpu").ok
    assert any("on a stale card" in fault for fault in model.faults)


@pytest.mark.parametrize("how", ["op list", "black list", "build"])
def test_a_sum_that_falls_back_leaves_the_norm_incomplete(card_model, how):
    model = card_model()
    if how == "op list":
        del model.op_list["reduce_sum"]
    elif how == "black list":
        os.environ["XPU_BLACK_LIST"] = "tril,reduce_sum"
    else:
        model.unregistered.add(("sum", "float32"))
    report = sweep("rms_norm", "xpu")
    assert (report.ok, report.failed) == (False, 0)
    assert "INCOMPLETE" in str(report)
    # Rows of one element have nothing to sum, and those launches must not clear the rest.
    assert report.gaps == ["sum_squares did not always run on a card; the CPU stood in"]


def test_a_card_without_a_product_is_refused(card_model):
    card_model()
    os.environ["XPU_BLACK_LIST"] = "matmul_v2"
    with pytest.raises(ValueError, match="no matmul in float32"):
        sw.Device("xpu")


def test_a_fused_product_that_raises_does_not_stop_other_ops(card_model, monkeypatch):
    monkeypatch.setattr("card_model.CardModel._linear", lambda *_: 1 / 0)
    card_model()
    report = sweep("rms_norm", sw.Device("xpu", kernels="fused"), shapes="aligned")
    assert report.ok
    # The model cannot tell the card's version, and that costs no other entry.
    assert {"paddle_commit", "driver"} <= report.setup["versions"].keys()


def test_the_least_integer_is_found_through_max(card_model):
    model = card_model()
    low, high = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    plan = sw.infer_forward("min", [spec([3, 2], [1], "R", "int64")], {"axis": [1]})
    values = np.array([[high, low], [high, high - 1], [-1, 0]])
    assert sw.run(plan, [values], device="xpu").outputs[0].tolist() == [low, high - 1, -1]
    assert not model.faults


@pytest.mark.parametrize(
    ("generation", "precision", "before", "after", "gemm"),
    [
        ("KL3", None, [], PRECISE, "ieee"),
        ("KL3", None, ["XPU_PADDLE_FC_TRANS_A"], {"XPU_PADDLE_FC_TRANS_A", *PRECISE}, "ieee"),
        ("KL3", None, ["XPU_PADDLE_FC_LOCAL_INT16"], {"XPU_PADDLE_FC_LOCAL_INT16"}, "ieee"),
        ("KL3", None, ["XPU_PADDLE_FC_INT16"], {"XPU_PADDLE_FC_INT16"}, "int16"),
        ("KL3", "highest", ["XPU_PADDLE_FC_TF32"], PRECISE, "ieee"),
        ("KL3", "fast", PRECISE, {"XPU_PADDLE_FC_TF32"}, "tf32"),
        ("KL2", "fast", ["XPU_PADDLE_FC_TRANS_A", *PRECISE], {"XPU_PADDLE_FC_TRANS_A"}, "int16"),
    ],
)
def test_only_variables_that_select_a_precision_count(
    card_model, generation, precision, before, after, gemm
):
    card_model(generation)
    os.environ.update(dict.fromkeys(before, "1"))
    assert sw.Device("xpu", gemm_precision=precision).gemm == gemm
    assert {name for name in os.environ if name.startswith("XPU_PADDLE_FC_")} == after


@pytest.mark.parametrize(("error", "passes"), [(1.1e-5, True), (1e-4, False)])
def test_the_error_of_a_long_product_is_stated_and_allowed_up_to_a_limit(card_model, error, passes):
    import paddle

    def drift(product, k):
        noise = np.random.default_rng(0).choice(np.float32([-1, 1]), product.shape)
        return product + paddle.to_tensor(noise) * product.abs().max() * (error if k > 2000 else 0)

    card_model().drift = drift
    plan = sw.infer_forward("matmul", [spec([16, 4096], [1], "R"), spec([4096, 16], [1], "R")])
    report = sw.verify(plan, device="xpu")
    assert (report.ok, report.gemm) == (passes, "ieee")
    assert math.isclose(float(report.setup["settings"]["gemm_error_at_4096"]), error, rel_tol=0.1)


@pytest.mark.parametrize("form", ["gelu", "gelu_tanh"])
def test_the_fused_gelu_serves_the_form_that_it_is_seen_to_have(card_model, form):
    model = card_model()
    model.tanh_epilogue = form == "gelu_tanh"
    device = sw.Device("xpu", kernels="fused")
    report = sweep("fused_gemm_epilogue", device, shapes="aligned")
    assert report.ok, report
    kernels = {"fused_gemm_epilogue" + end for end in ("", "+relu", f"+{form}")}
    assert set(report.coverage["fused"]["xpu:0"]) == kernels
    assert not model.faults


@pytest.mark.parametrize("alone", [False, True])
def test_fused_kernels_keep_the_rules_whatever_the_norm_returns(card_model, alone):
    model = card_model()
    model.norm_comes_alone = alone
    device = sw.Device("xpu", kernels="fused", cards=[3, 6])
    for op in FUSED_OPS:
        report = sweep(op, device, shapes="aligned")
        assert report.ok, report
    assert not model.faults


@pytest.mark.parametrize(("generation", "sweeps_made"), [("KL3", 18), *[("KL2", 12)] * THOROUGH])
def test_the_guides_commands_work_as_written(
    card_model, generation, sweeps_made, monkeypatch, tmp_path, capsys
):
    """The first test here has all the ops and sizes. The launcher is tested on the CPU."""
    model = card_model(generation)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sweeps, "ops", lambda: ["matmul"])
    monkeypatch.setattr(
        sweeps,
        "verify",
        lambda op, mesh=(2,), **options: sw.verify(op, mesh=mesh, shapes="aligned", **options),
    )
    guide = (ROOT / "docs/xpu.md").read_text().partition("## Options")[0]
    commands = re.findall(r'^ +(?:shardwise|"\$\(which shardwise\)") (.*)', guide, re.MULTILINE)
    assert len(commands) == 4
    for command in commands:
        assert main(shlex.split(command)) == 0, capsys.readouterr().out
    assert len(sw.load("report.json")) == sweeps_made
    assert not model.faults
