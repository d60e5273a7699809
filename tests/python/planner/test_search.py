"""The planner's plans are the fastest that fit, by HiGHS, and compute what PyTorch does.

SHARDWISE_SMALL_MODELS sets how many more models there are, on any mesh.
"""

import os
import pickle
import random

import numpy as np
import pytest
from highs import Program

import shardwise as sw
from pipelines import language_model
from random_graphs import RandomGraph
from small_models import least_memory, slow_cluster, small_model, strained

MORE = int(os.environ.get("SHARDWISE_SMALL_MODELS", 0))
# HiGHS needs minutes for matrices on three axes.
MODELS = [
    *((seed, {"mesh": [2 + seed % 3], "length": 2}) for seed in range(12)),
    *((seed, {"mesh": [2, 2 + seed % 2], "length": 1}) for seed in (12, 15)),
    *((seed, {"mesh": [2, 3, 2], "vectors": True}) for seed in range(16, 18)),
    *((seed, {}) for seed in range(100, 100 + MORE)),
]


@pytest.mark.parametrize(("seed", "options"), MODELS, ids=str)
def test_highs_finds_nothing_faster_and_nothing_under_the_bound(seed, options):
    graph = small_model(seed, **options)
    count = 2 if seed % 2 and "vectors" not in options and graph["x"].shape[0] % 2 == 0 else 1
    cluster = strained(graph, seed, count)
    plan = sw.autoshard(graph, cluster, microbatches=count)
    assert plan.estimate.fits and sw.verify(plan).ok
    problem = sw._core.StepProblem(graph, cluster, microbatches=count)
    problem.add_all_peaks()
    rival = Program(problem).solve(cluster.memory, plan.estimate.seconds, mip_rel_gap=1e-3)
    theirs = sw.estimate(rival, cluster)
    assert theirs.fits
    assert plan.lower_bound <= theirs.seconds <= 1.002 * plan.estimate.seconds
    assert plan.estimate.seconds <= 1.01 * theirs.seconds


@pytest.mark.parametrize("seed", range(40))
def test_no_scheme_that_fits_is_faster(seed):
    graph = small_model(seed, mesh=[[4], [2, 2], [3, 2]][seed % 3])
    cluster = strained(graph, seed)
    plan = sw.autoshard(graph, cluster)
    assert plan.estimate.seconds <= 1.01 * plan.lower_bound
    axes = len(graph.mesh.shape)
    for x, even, odd in [
        ("S(0),S(0)", "R,R", "R,R"),
        ("S(0),S(0)", "S(0),S(0)", "S(0),S(0)"),
        ("S(0),R", "R,S(1)", "R,S(0)"),
        ("R,R", "S(1),S(1)", "S(0),S(0)"),
    ]:
        named = {"x": x, "w*": even} | ({"w[13]": odd} if "w1" in plan.given.names else {})
        layouts = {name: ",".join(text.split(",")[-axes:]) for name, text in named.items()}
        for regather in (False, True):
            theirs = sw.estimate(
                sw.propagate(graph.on(layouts=layouts), backward=True, regather=regather), cluster
            )
            assert not theirs.fits or plan.estimate.seconds <= 1.001 * theirs.seconds


def graphs(count):
    every = (RandomGraph(seed) for seed in range(count))
    return [one for one in every if one.graph.mesh.shape != (2, 2, 2)]


def test_plans_of_any_ops_give_pytorchs_values_and_gradients():
    recomputed = 0
    for one in graphs(60):
        cluster = slow_cluster(one.seed, one.graph.mesh.size)
        given, expected = one.by_torch()
        for recompute in (True, "*"):
            plan = sw.autoshard(one.graph, cluster, recompute=recompute)
            recomputed += plan.estimate.time["recomputation"] > 0
            copy = pickle.loads(pickle.dumps(plan))
            assert copy == plan and sw.estimate(copy, cluster) == plan.estimate, one
            assert sw.verify(copy).ok, one
            for name, actual in sw.run(plan, given).outputs.items():
                np.testing.assert_allclose(actual, expected[name], 1e-9, 1e-9, err_msg=str(one))
    assert recomputed > 30


def test_the_problem_has_the_time_of_any_plan_and_never_more_memory():
    """The bound rests on this."""
    compared = 0
    cases = [(one.graph, 1) for one in graphs(60)]
    cases += [(language_model(sw.Mesh([2]), layers=1), 4)] * 24
    for seed, (graph, count) in enumerate(cases):
        cluster, rng = slow_cluster(seed, graph.mesh.size), random.Random(seed)
        problem = sw._core.StepProblem(graph, cluster, "adamw", rng.choice([False, "*"]), count)
        problem.add_all_peaks()
        numbers = problem.numbers()
        sizes = [size * len(states) for size, states, _ in numbers["variables"]]
        for _ in range(6):
            values = [rng.randrange(size) for size in sizes]
            exposed, *others = problem.terms(values)
            times, peaks = np.split(others, [numbers["times"] - 1])
            if np.isfinite(exposed + sum(times)):
                true = sw.estimate(problem.plan(values), cluster)
                assert exposed + max(times) == pytest.approx(true.seconds, 1e-3), seed
                assert max(peaks) <= true.memory_bytes, seed
                compared += 1
    assert compared > 250


@pytest.mark.parametrize("seed", range(8))
def test_the_least_memory_that_it_names_is_enough(seed):
    graph = small_model(seed, mesh=[4], length=2)
    least = least_memory(graph, seed)
    assert sw.autoshard(graph, slow_cluster(seed, 4, least)).estimate.memory_bytes <= least
    with pytest.raises(ValueError, match="no plan fits"):
        sw.autoshard(graph, slow_cluster(seed, 4, 0.99 * least))
