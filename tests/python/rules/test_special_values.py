"""One NaN in an input or in an output's gradient spreads as it does in PyTorch."""

import numpy as np
import pytest

from op_table import OPS
from peer_cases import cases
from torch_peers import by_shardwise, by_torch, out_grads_for, some_strategies

GRADIENT_OPS = {op for op in OPS if op.endswith("_grad")}
PLACES = 12  # How many elements of each tensor hold the NaN in turn.


def loss_cases():
    """Row 2 is ignored, and class 1, which row 1 names, may have no weight."""
    logits, labels = np.random.default_rng(0).normal(size=(4, 3)), np.array([0, 1, -100, 0])
    for reduction in ["mean", "sum", "none"]:
        for smoothing in [0, 0.2]:
            for weight in [[], [np.array([0.5, 0, 2])]]:
                attrs = {"reduction": reduction, "label_smoothing": smoothing}
                yield "cross_entropy", [logits, labels, *weight], attrs


def is_settled(op, arrays, attrs):
    """Whether the call has a gradient, is finite and small, and PyTorch's answer is no accident.

    A NaN at a position that `causal` masks reaches the result if a kernel multiplies it by a
    probability of zero, and not if the kernel skips that block. So with a pixel that
    roi_align weighs by zero.
    """
    return (
        not (attrs.get("causal") or attrs.get("window") or ("attention" in op and len(arrays) > 3))
        and op != "roi_align"
        and all(a is not None and np.isfinite(a).all() and a.size < 500 for a in arrays)
        and out_grads_for(op, arrays, attrs)
    )


CASES = [case for case in [*cases(), *loss_cases()] if is_settled(*case)]


def with_one_nan(arrays):
    """(key, flat index, arrays) for places in each float array of the dict."""
    for key, array in arrays.items():
        for at in np.unique(np.linspace(0, array.size - 1, PLACES, dtype=int)):
            if array.dtype.kind == "f":
                spoilt = array.copy()
                spoilt.flat[at] = np.nan
                yield key, at, arrays | {key: spoilt}


def test_every_op_with_a_gradient_has_a_case():
    assert {f"{op}_grad" for op, _, _ in CASES} == GRADIENT_OPS - {"roi_align_grad"}


@pytest.mark.parametrize(("op", "arrays", "attrs"), [pytest.param(*c, id=c[0]) for c in CASES])
def test_values_and_gradients_are_nan_where_pytorchs_are(op, arrays, attrs):
    plans = some_strategies(op, arrays, attrs, 5)
    inputs = dict(zip(plans[0].inputs.names, arrays, strict=False))
    out_grads = out_grads_for(op, arrays, attrs)
    trials = [(name, at, each, out_grads) for name, at, each in with_one_nan(inputs)]
    trials += [(f"out_grad{i}", at, inputs, each) for i, at, each in with_one_nan(out_grads)]
    compared, differences = 0, {}
    for spoilt, at, given, seeds in trials:
        values, grads = by_torch(op, given.values(), attrs, seeds)
        for plan in plans:
            ours, our_grads = by_shardwise(plan, list(given.values()), seeds)
            for (name, actual), expected in zip(
                (ours | our_grads).items(), values + grads, strict=True
            ):
                got, want = (np.isnan(a).ravel() for a in (actual, expected))
                if (op, spoilt, name) == ("prod", "x", "x_grad"):
                    # PyTorch divides the product by the NaN, unless x has a zero in any row. So
                    # the gradient of the NaN itself is an accident.
                    got[at] = want[at]
                compared += 1
                if (got != want).any():
                    differences[spoilt, name] = (
                        f"with NaN in {spoilt}[{at}], {plan.strategy} gives {name} NaN at "
                        f"{np.flatnonzero(got)}, and PyTorch at {np.flatnonzero(want)}"
                    )
    assert not differences, "\n".join([str(attrs), *differences.values()])
    assert len(plans) >= 3 and compared >= PLACES * len(plans)
