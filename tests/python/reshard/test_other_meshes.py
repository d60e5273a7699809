"""Reshards between meshes, in one process. comm/ runs them under the launchers."""

import math
import pickle
import random

import numpy as np
import pytest

import shardwise as sw
from layouts import assert_verifies, index_of, interleaved, numbered, random_layout

FIRST, SECOND = sw.Mesh([2]), sw.Mesh([2], process_ids=[2, 3])


def on(mesh, placements, shape=(4, 8)):
    return sw.TensorSpec.from_placements(shape, mesh, placements)


def random_pair(rng, reductions=None):
    """On meshes that are disjoint, overlap, or have the same processes."""
    shape = rng.choices([1, 5, 6, 12], k=rng.randint(0, 2))
    for _ in range(2):
        axes = rng.choice([[1], [2], [3], [4], [2, 2], [2, 3], [6]])
        size = math.prod(axes)
        ids = rng.sample(range(rng.choice([size, 6, 20])), size)
        spec = sw.TensorSpec(shape, sw.Mesh(axes, process_ids=ids))
        laid = random_layout(rng, spec, reductions or ["sum"])
        yield interleaved(
            rng, laid if reductions else sw.TensorSpec(shape, spec.mesh, laid.dims_mapping)
        )


def elements(spec, process):
    if process not in spec.mesh.process_ids:
        return set()
    return set(np.ravel(numbered(spec)[index_of(spec, spec.mesh.process_ids.index(process))]))


def test_each_process_receives_just_what_it_lacks():
    rng, across = random.Random(0), 0
    for _ in range(500):
        source, target = random_pair(rng)
        if source.mesh == target.mesh:
            continue
        plan = sw.reshard(source, target)
        result = sw.run(plan, [numbered(source)])
        for rank, shard in enumerate(result.shards[0]):
            np.testing.assert_array_equal(shard, numbered(source)[index_of(target, rank)])
        processes = sorted({*source.mesh.process_ids, *target.mesh.process_ids})
        lacking = [4 * len(elements(target, p) - elements(source, p)) for p in processes]
        assert result.received_bytes == lacking, plan
        assert result.comm_bytes == plan.comm_bytes == max(lacking)
        assert [step.kind for step in plan.steps] == ["transfer"]
        across += 1
    assert across > 400


def test_partial_ends_verify_and_are_stored():
    rng, partial = random.Random(1), 0
    for _ in range(400):
        source, target = random_pair(rng, ["sum", "sum", "avg", "max", "prod"])
        cost = rng.choice([None, {"latency": 1e-6, "bandwidth": 1e9}])
        plan = sw.reshard(source, target, cost=cost)
        assert pickle.loads(pickle.dumps(plan)) == plan
        assert_verifies(plan)
        partial += bool(source.partial)
    assert partial > 100


@pytest.mark.parametrize(
    ("source", "target", "kinds", "elements"),
    [
        ("P", "S(0)", ["transfer"], 64),
        ("P", "R", ["transfer", "all_gather"], 64 + 48),
        ("P", "P", ["transfer", "make_partial"], 64),
        ("R", "P", ["transfer", "make_partial"], 16),
    ],
)
def test_a_partial_crosses_in_pieces(source, target, kinds, elements):
    other = sw.Mesh([4], process_ids=[4, 5, 6, 7])
    plan = sw.reshard(on(sw.Mesh([4]), source, [8, 8]), on(other, target, [8, 8]))
    assert plan.comm_bytes == 4 * elements
    assert source == target or [step.kind for step in plan.steps] == kinds


def test_a_request_gives_its_output_a_mesh():
    tensor = {"shape": [4, 8], "placements": ["S(0)"]}
    request = {"op": "reshard", "mesh": [2], "inputs": [tensor]}
    plan = sw.reshard(on(FIRST, "S(0)"), on(SECOND, "S(0)"))
    for output in (tensor | {"mesh": {"shape": [2], "process_ids": [2, 3]}}, plan.outputs[0]):
        assert sw.infer(request | {"outputs": [output]}) == plan
    assert sw.run(plan, [np.ones((4, 8))]).received_bytes == [0, 0, 64, 64]
    assert plan.memory_bytes == 64
    assert "on mesh 2 (process ids 0, 1) -> S(0) on mesh 2 (process ids 2, 3)" in plan.explain()
    assert "transfer to mesh 2" in str(sw.show(plan))


def test_a_large_transfer_shrinks():
    plan = sw.reshard(
        on(FIRST, "P", [10**5, 10**5]), on(SECOND, "S(1,split_factor=5)", [10**5] * 2)
    )
    assert sw.verify(plan, shrink=True).ok


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b: sw.infer_forward("add", [a, b]),
        lambda a, b: sw.infer_forward("relu", [b], outputs=[a]),
        lambda a, b: sw.check_claim(np.abs, [a], [b]),
        lambda a, b: sw.dump(sw.reshard(a, b)),
    ],
)
def test_a_message_about_two_meshes_shows_what_differs(call):
    with pytest.raises(ValueError, match=r"process ids 0, 1\).*process ids 2, 3\)"):
        call(on(FIRST, "R"), on(SECOND, "R"))
