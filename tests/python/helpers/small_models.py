"""Seeded models without annotations, small enough for any solver, and clusters that strain them."""

import random
import re

import pytest

import shardwise as sw

MESHES = [[2], [3], [4], [8], [2, 2], [2, 3], [4, 2], [2, 2, 2]]


def small_model(seed, mesh=None, length=None, vectors=False):
    """A chain of products, some with an activation, a norm or a skip connection."""
    rng = random.Random(seed)
    mesh = sw.Mesh(mesh or rng.choice(MESHES))
    graph = sw.Graph(mesh)
    sizes = [6, 8, 16, 30, 64, 96]
    if vectors:
        shape = [rng.choice([24, 100, 1000])]
        x = graph.call("multiply", [graph.input("x", shape, grad=False), graph.weight("w0", shape)])
        graph.output(graph.call("mean", [x]))
        return graph
    x = graph.input("x", [rng.choice([3, 8, 64, 256]), rng.choice(sizes)], grad=False)
    for i in range(length or rng.randint(1, [5, 3, 1][len(mesh.shape) - 1])):
        width = x.shape[1] if rng.random() < 0.3 else rng.choice(sizes)
        y = graph.call("matmul", [x, graph.weight(f"w{i}", [x.shape[1], width])])
        step = rng.choice(["gelu", "gelu", "rms_norm", "softmax", None])
        if step == "rms_norm":
            y = graph.call(step, [y, graph.weight(f"scale{i}", [width])])["out"]
        elif step:
            y = graph.call(step, [y])
        x = graph.call("add", [x, y]) if x.shape == y.shape else y
    graph.output(graph.call("mean", [x]))
    return graph


def slow_cluster(seed, size, memory=1e9):
    """Work, memory traffic and communication all count for such small tensors."""
    rng = random.Random(seed)
    nodes = rng.choice([n for n in (1, 2) if size % n == 0])
    return sw.Cluster(
        nodes=nodes,
        cards=size // nodes,
        flops=10 ** rng.uniform(8, 10),
        memory=memory,
        memory_bandwidth=10 ** rng.uniform(9, 10),
        link_bandwidth=10 ** rng.uniform(8, 9.5),
        network_bandwidth=10 ** rng.uniform(7.5, 8.5),
        link_latency=10 ** rng.uniform(-8, -5),
    )


def bytes_named(call):
    with pytest.raises(ValueError, match="The least memory that would do") as refusal:
        call()
    return int(re.search(r"\((\d+) bytes", str(refusal.value))[1])


def least_memory(graph, seed, microbatches=None):
    cluster = slow_cluster(seed, graph.mesh.size, 1)
    return bytes_named(lambda: sw.autoshard(graph, cluster, microbatches=microbatches))


def strained(graph, seed, microbatches=None):
    """Its memory is somewhere between the least that would do and what the fastest plan takes."""
    ample = sw.autoshard(graph, slow_cluster(seed, graph.mesh.size), microbatches=microbatches)
    least = least_memory(graph, seed, microbatches)
    memory = random.Random(seed).uniform(least, ample.estimate.memory_bytes)
    return slow_cluster(seed, graph.mesh.size, int(memory))
