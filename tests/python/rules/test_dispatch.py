"""The bytes of a dispatch: in the plan, at worst, and for the ids of a run."""

import itertools
import json

import numpy as np
import pytest

import shardwise as sw

MESH = sw.Mesh([4])
HIDDEN, WIDTH = 8, 3


def plan_for(tokens, k, experts):
    shapes = [[tokens, HIDDEN], [tokens, k], [tokens, k]]
    shapes += [[experts, 2 * WIDTH, HIDDEN], [experts, HIDDEN, WIDTH]]
    dtypes = ["float32", "int64", "float32", "float32", "float32"]
    specs = [
        sw.TensorSpec.from_placements(shape, MESH, "S(0)", dtype=dtype)
        for shape, dtype in zip(shapes, dtypes, strict=True)
    ]
    return sw.infer_forward("experts", specs, strategy="t@e")


def moved(plan, ids):
    arrays = {name: np.ones(spec.shape, spec.dtype) for name, spec in plan.given.items()}
    return sw.run(plan, arrays | {"ids": np.array(ids)}).comm_bytes


def test_even_routing_moves_what_the_plan_says():
    pairs = list(itertools.combinations(range(8), 2))
    plan = plan_for(4 * len(pairs), 2, 8)
    assert moved(plan, pairs * 4) == plan.comm_bytes < plan.worst_bytes / 1.5


def test_rows_that_go_everywhere_move_the_worst_and_those_that_stay_nothing():
    plan = plan_for(12, 4, 4)
    assert moved(plan, [range(4)] * 12) == plan.worst_bytes
    assert moved(plan, [[token // 3] * 4 for token in range(12)]) == 9 * 4 * 8  # Only the ids.


def test_a_row_goes_once_to_a_rank_with_several_of_its_experts():
    plan = plan_for(4, 2, 8)
    ids, row = 3 * 2 * 8, 4 * HIDDEN
    assert moved(plan, [[0, 1]] * 4) == ids + 3 * (row + 2 * 4) + row


def test_an_id_that_names_no_expert_is_refused():
    with pytest.raises(ValueError, match="ids holds 8, but must be from 0 to 7"):
        moved(plan_for(4, 2, 8), [[0, 8]] * 4)


def test_the_search_dispatches_where_that_moves_least():
    specs = [spec for _, spec in plan_for(64, 2, 8).given.items()]
    wide = [sw.TensorSpec([8, 512, HIDDEN], MESH, [0, -1, -1])]
    wide += [sw.TensorSpec([8, HIDDEN, 256], MESH, [0, -1, -1])]
    assert sw.infer_forward("experts", specs[:3] + wide).strategy == "t@e"


@pytest.mark.parametrize("change", [{"site": 1}, {"reads": [0]}, {"reads": [0, 1]}, {"axes": []}])
def test_a_stored_dispatch_that_is_not_its_strategys_is_refused(tmp_path, change):
    sw.save(plan_for(8, 2, 8), path := tmp_path / "plan.json")
    fields = json.loads(path.read_text())
    assert fields["steps"][1]["kind"] == "dispatch"
    fields["steps"][1] |= change
    path.write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=r"steps\[1\]"):
        sw.load(path)


@pytest.mark.parametrize("strategy", ["t@e/t", "t/t@e", "t@e/e", "e/t@e", "t@e/t@e"])
def test_an_id_holds_wherever_the_dispatching_axis_stands(strategy):
    mesh = sw.Mesh([2, 3])
    specs = [sw.TensorSpec(x.shape, mesh, dtype=x.dtype) for x in plan_for(13, 2, 7).given]
    plan = sw.infer_forward("experts", specs, strategy=strategy)
    assert plan.strategy == strategy and sw.verify(plan).ok
