"""Each stated limit, just past it, in a process that has little memory to spare."""

import sys

import pytest

import shardwise as sw
from commands import output_of

# A call that set to work before refusing would run out of memory, which is another error. Of the
# 416 MiB that are left, a run may use 256: the rest is set aside for OpenBLAS.
PROGRAM = """
import resource
import numpy as np
import shardwise as sw
from shardwise import Mesh, TensorSpec

def spec(shape, mesh, placements, dtype="float32"):
    return TensorSpec.from_placements(shape, Mesh(mesh), placements, dtype)

def product(shape, axes):
    return [TensorSpec(shape, Mesh([2] * axes))] * 2

def file_of(text, size=0):
    with open("input.json", "w") as file:
        file.write(text)
        file.truncate(max(size, len(text)))
    return "input.json"

def chain(meshes, rows=4):
    g = sw.Graph(meshes[0])
    x = g.input("x", [rows, 2])
    for i, mesh in enumerate(meshes):
        x = g.call("matmul", [x, g.weight(str(i), [2, 2], mesh and sw.DistAttr(mesh, [None] * 2))])
    g.output(g.call("sum", [x]))
    return g

def register(notation):
    sw.register_op("mine", notation, [], abs)

def cap(spare_mib):
    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[0]) * resource.getpagesize() + (spare_mib << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

{setup}
cap({spare})
try:
    print({call})
except ValueError as error:
    print("refused:", error)
"""

OUTER = "sw.infer_forward('matmul', [spec([N, 1], [2], 'S(0)'), spec([1, N], [2], 'R')])"
COLUMNS = "[np.ones((N, 1), 'float32'), np.ones((1, N), 'float32')]"
FULL_GRAPH = "g = sw.Graph(Mesh([2]))\nfor i in range(2**20): g.input(str(i), [])"
WIDE_GRAPH = """
g = sw.Graph(Mesh([2]))
xs = [g.input("x", [2]).name] * 1024
g.output(*(g.call("concat", xs) for _ in range(4097)))
"""
DENSE_GRAPH = """
g = sw.Graph(Mesh([2]))
xs = [g.input("x", [4096, 2], "S(0)", grad=True)]
for i in range(70):
    w = g.weight(f"w{i}", [2 * len(xs), 2], "R")
    xs.append(g.call("relu", g.call("matmul", [g.call("concat", xs, {"axis": 1}), w])))
g.output(xs[-1])
"""
# The call, and part of its refusal. What comes before the cap may follow.
PAST = {
    "axes": ("Mesh([1] * 9)", "8"),
    "devices": ("Mesh([2**20 + 1])", "1048576"),
    "devices that overflow": ("Mesh([2**62, 4])", "1048576"),
    "dims": ("TensorSpec([1] * 17, Mesh([2]))", "16"),
    "a tensor's bytes": ("TensorSpec([2**61], Mesh([2]))", "too large"),
    "a plan's bytes": (
        "sw.reshard(spec([2**61 - 1], [2], 'P'), spec([2**61 - 1], [2], 'R'))",
        "overflow 64 bits",
    ),
    "strategies": ("sw.strategies('matmul', product([8, 8], 7))", "limit of 1000000"),
    "a dump's strategies": (
        "sw.dump([{'op': 'rms_norm', 'inputs': product([8, 8], 4)[:1], 'attrs': {'epsilon': n}}"
        " for n in range(600)])",
        "limit of 262,144",
    ),
    "a dump's matrices": ("sw.dump('relu', product([8] * 4, 5)[0])", "limit of 16,777,216"),
    "operands": ("sw.infer_forward('concat', product([2], 1)[:1] * 1025)", "at most 1024"),
    "a graph's tensors": ("g.input('last', [])", "limit of 1048576", FULL_GRAPH),
    "a graph's operands": ("sw.propagate(g)", "limit of 4194304 operands", WIDE_GRAPH),
    "a split factor": ("spec([2**25 + 2], [2], 'S(0,split_factor=16777217)')", "1 to 16777216"),
    "sections": ("spec([1025], [2], f'S(0,sections={[1] * 1025})')", "1 to 1024"),
    "a constant": (
        "sw.Graph(Mesh([2])).constant('c', values)",
        "16777216",
        "values = np.arange(2**24 + 1, dtype='float32') % 7",
    ),
    "stages by hand": (
        "sw.propagate(chain([Mesh([1], process_ids=[i]) for i in range(1025)]))",
        "1024",
    ),
    "stages": ("sw.autoshard(chain([None]), sw.Cluster('a100', nodes=1025), stages=1025)", "1024"),
    "micro-batches": ("sw.propagate(chain([Mesh([2])], 65537), microbatches=65537)", "65536"),
    "the planner's axes": (
        "sw.autoshard(chain([Mesh([2] * 4)]), sw.Cluster('a100', nodes=2))",
        "3 ",
    ),
    "a cluster's cards": ("sw.Cluster('a100', nodes=2**17 + 1)", "1048576"),
    "a notation's tensors": (
        "register(' '.join(f'x{i}[m]' for i in range(256)) + ' -> out[m]')",
        "256",
    ),
    "a notation's factors": (
        "register(' '.join(f'x{i}[f{i}!]' for i in range(49)) + ' -> out[]')",
        "48",
    ),
    "a file's size": ("sw.load(path)", "256 MiB", "path = file_of('{}', 2**28 + 1)"),
    "nesting": ("sw.load(file_of('[' * 33 + ']' * 33))", "32"),
    "ranks": ("sw.verify(sw.reshard(*[spec([4], [4097], 'R')] * 2))", "limit of 4096"),
    "pairs of ranks": (
        "sw.verify(sw.reshard(spec([4], [1449], 'S(0)'), spec([4], [1449], 'R')))",
        "limit of 2097152",
    ),
    "a run's memory": (f"sw.run({OUTER}, {COLUMNS})", "GiB of memory", "N = 8200"),
    "a reference's memory": (f"sw.verify({OUTER})", "shrink option", "N = 2900"),
    "a claim's memory": (
        f"sw.check_claim('matmul', (p := {OUTER}).inputs, p.outputs)",
        "GiB of memory",
        "N = 3100",
    ),
    "a graph's memory": (
        "sw.verify(sw.propagate(g))",
        "GiB of memory",
        "g = sw.Graph(Mesh([2])); g.output(g.call('relu', g.input('x', [1500, 1500])))",
    ),
}


def answer(folder, call, setup="", spare=416):
    program = PROGRAM.format(call=call, setup=setup, spare=spare)
    return output_of(sys.executable, "-c", program, cwd=folder)


@pytest.mark.parametrize("limit", PAST)
def test_just_past_a_limit_is_refused_before_memory_runs_out(limit, tmp_path):
    call, message, *setup = PAST[limit]
    text = answer(tmp_path, call, *setup)
    assert text.startswith("refused:") and message in text, text


def test_too_many_json_values_are_refused_in_a_few_times_the_files_size(tmp_path):
    setup = "path = file_of('[' + '0,' * (40_000_000 - 1) + '0]\\n::')"
    assert "limit of 40000000 values" in answer(tmp_path, "sw.load(path)", setup, spare=512)


def test_under_the_same_cap_a_smaller_plan_runs_and_a_larger_one_shrinks(tmp_path):
    assert ": ok" in answer(tmp_path, f"sw.verify({OUTER})", "N = 1500; sw.verify('matmul')")
    text = answer(tmp_path, f"sw.verify({OUTER}, shrink=True)", "N = 10**6")
    assert ": ok" in text and "shrunk" in text


def test_dense_skip_connections_are_planned_under_the_same_cap(tmp_path):
    call = "{s.tensor[0] for s in sw.propagate(g, backward=True).steps if s.comm_bytes}"
    assert answer(tmp_path, call, DENSE_GRAPH) == "{'w'}\n"


def test_the_limits_themselves_are_allowed():
    mesh = sw.Mesh([2**13, *[2] * 7])
    x = sw.TensorSpec([2] * 16, mesh, [[axis] for axis in range(8)] + [None] * 8)
    assert sw.infer_forward("relu", x).outputs["out"] == x


@pytest.mark.parametrize("size", [2**63 - 2, 2**62 + 1, 2**61 + 3])
def test_shards_of_a_size_near_2_to_the_63_tile_it(size):
    x = sw.TensorSpec([size], sw.Mesh([3, 5]), [[1, 0]], "bool")
    cuts = sorted((s.start, s.stop) for (s,) in map(x.local_slices, range(15)))
    assert [start for start, _ in cuts] + [size] == [0] + [stop for _, stop in cuts]


def test_figures_near_2_to_the_63_are_exact():
    size, mesh = 2**62 + 1, sw.Mesh([3])
    plan = sw.reshard(*(sw.TensorSpec([size], mesh, [axis], "bool") for axis in (0, None)))
    chunk = -(-size // 3)
    assert (plan.comm_bytes, plan.memory_bytes) == (2 * chunk, size + chunk)

    x = sw.TensorSpec([2**30, 2**29], mesh, [None, 0], "bfloat16")
    product = sw.infer_forward("matmul", [x, x], {"trans_y": True})
    assert product.flops == pytest.approx(2 * 2**60 * -(-(2**29) // 3), rel=1e-15)
