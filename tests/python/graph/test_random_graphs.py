"""Plans of random graphs compute what PyTorch does, and `verify` passes them in every float type.

SHARDWISE_RANDOM_GRAPHS sets how many graphs there are.
"""

import os
from collections import Counter

import numpy as np
import pytest

import shardwise as sw
from graph_rows import ROWS, WITHOUT_ROWS
from op_table import FLOATS, FORWARD_OPS
from random_graphs import REDUCTIONS, RandomGraph

COUNT = int(os.environ.get("SHARDWISE_RANDOM_GRAPHS", 300))
FEATURES = {
    *ROWS,
    "regather",
    "cost",
    *(
        f"{role} {kind}"
        for role in ["input", "result", "gradient", "reshard"]
        for kind in ["uneven", "split_factor", "sections", *REDUCTIONS["float64"]]
    ),
    *(f"{role} {kind}" for role in ["input", "result"] for kind in REDUCTIONS["bool"]),
}


def assert_all_pass(check, dtypes):
    """Goes on after a failure, to name every seed that fails and to show the first few."""
    passed, features, faults = 0, Counter(), {}
    for seed in range(COUNT):
        graph = RandomGraph(seed, dtypes[seed % len(dtypes)])
        try:
            check(graph)
        except (AssertionError, ValueError) as error:
            faults[seed] = f"{graph}\n{error}"
        else:
            passed += 1
            features.update(graph.features)
    if faults:
        pytest.fail(
            "\n\n".join([f"seeds {list(faults)} fail", *list(faults.values())[:3]]), pytrace=False
        )
    assert passed == COUNT
    assert [name for name in FEATURES if features[name] < COUNT // 300] == []


def test_every_forward_op_has_a_row():
    assert set(ROWS) == set(FORWARD_OPS) - WITHOUT_ROWS


def test_values_and_gradients_match_pytorch():
    def check(graph):
        given, expected = graph.by_torch()
        actual = dict(sw.run(graph.plan(), given).outputs.items())
        assert actual.keys() == expected.keys()
        assert any(name.endswith(".grad") for name in actual)
        for name, want in expected.items():
            assert np.isfinite(want).all()
            np.testing.assert_allclose(actual[name], want, 1e-9, 1e-9, err_msg=name, strict=True)

    assert_all_pass(check, ["float64"])


@pytest.mark.parametrize("dtypes", [FLOATS[:2], FLOATS[2:]], ids=str)
def test_verify_passes(dtypes):
    def check(graph):
        report = sw.verify(graph.plan(), seed=graph.seed)
        assert report.ok, str(report)

    assert_all_pass(check, dtypes)
