"""What the training jobs of both frameworks share. Every rank runs all their cases."""

import gc
import pickle
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

import shardwise as sw
from shardwise import _core
from shardwise._parallelize.device import TrainingDevice
from shardwise._parallelize.routine import Lowering, Routine, advance
from shardwise._parallelize.shards import replicated

STEPS = 20
MESH = sw.Mesh({"dp": 2, "tp": 2})
SCHEMES = ["data", "fully sharded", "tensor and sequence", "searched"]


def plan_by(scheme, graph, data, weights, split, sequence):
    """`split` has the tensor-parallel placements, and `sequence` the tensors between the blocks."""
    if scheme == "searched":
        cluster = sw.Cluster(
            "a100", nodes=2, cards=2, flops=1e8, link_latency=1e-9, network_latency=1e-9
        )
        return sw.autoshard(graph, cluster, stages=1, microbatches=3, recompute="*.[01]")
    layouts = dict.fromkeys(data, "S(0),S(0)") | dict.fromkeys(weights, "R,R")
    stationary = {"dp": "activations", "tp": "activations"}
    if scheme == "fully sharded":
        layouts |= dict.fromkeys(weights, "S(0),S(0)")
    elif scheme == "tensor and sequence":
        layouts |= dict.fromkeys(data, "S(0),R") | dict.fromkeys(sequence, "S(0),S(1)")
        layouts |= {pattern: f"R,{placement}" for pattern, placement in split.items()}
        stationary["tp"] = "weights"
    return sw.propagate(graph.on(MESH, layouts, stationary=stationary, regather=True))


def assert_near(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    for name, array in theirs.items():
        np.testing.assert_allclose(
            ours[name], array, 0, tolerance * max(np.abs(array).max(), 1e-2), err_msg=name
        )


def run_stored_graphs(own):
    """Any ops in any layouts, from whole arrays to whole arrays, with Shardwise's own masks."""
    lowering, layer = Lowering(own), own.layer

    def results(plan, tensors):
        routine = Routine(lowering, plan, [True] * len(plan.outputs))
        values = {
            value: x
            for end, parts in zip(routine.inputs, tensors, strict=True)
            for (value, _), x in zip(end, parts, strict=True)
        }
        constants = [0, *lowering.constants.tensors[1:]]
        return {i: x for tasks in routine.passes for i, _, x in advance(tasks, constants, values)}

    def shard(array, spec):
        whole = layer.upload(np.asarray(array, spec.dtype).reshape(-1), spec.dtype)
        return results(sw.reshard(replicated(spec), spec), [[whole]])[0]

    with (
        mock.patch.object(
            TrainingDevice, "draws_alike", property(lambda _: False, lambda *_: None), create=True
        ),
        mock.patch.object(own, "run_unseen", lambda call, _: call),
    ):
        for seed, plan, given, expected in pickle.loads(Path("graphs.pickle").read_bytes()):
            whole = _core.with_outputs_in(plan, [replicated(spec) for spec in plan.outputs])
            try:
                made = results(
                    whole, [[shard(given[name], spec)] for name, spec in plan.given.items()]
                )
                for i, name in enumerate(plan.outputs.names):
                    actual = layer.download(made[i]).reshape(np.shape(expected[name]))
                    np.testing.assert_allclose(actual, expected[name], 1e-7, 1e-7, err_msg=name)
            except Exception as error:
                raise AssertionError(f"graph {seed}: {plan.explain(full=True)}") from error


def run_cases(cases, rank, barrier):
    """Those whose names have a word of the command line, or all."""
    gc.set_threshold(100_000)  # As in conftest.py.
    for name, case in cases.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            start = time.perf_counter()
            case()
            barrier()
            if rank == 0:
                print(f"passed: {name}, in {time.perf_counter() - start:.1f} s", flush=True)
