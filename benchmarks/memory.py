"""Measures the peak memory of a run beside its live shards.

The plan is a training step through two MLP blocks at the sizes of ERNIE-4.5-VL's dense
MLP, with 2,560 tokens, on 8 ranks in this process.
"""

import re
from pathlib import Path

import numpy as np
from measure import figure, parser, row, table

import shardwise as sw

MESH = sw.Mesh({"dp": 2, "tp": 4})


def training_step(tokens: int, hidden: int, mlp: int) -> sw.Plan:
    graph = sw.Graph(MESH, backward=True)
    x = graph.input("x", [tokens, hidden], "S(0),S(1)", grad=True)
    for block in "ab":
        gain = graph.weight(f"{block}.gain", [hidden], "R,S(0)")
        up = graph.weight(f"{block}.up", [hidden, mlp], "R,S(1)")
        down = graph.weight(f"{block}.down", [mlp, hidden], "R,S(0)")
        x = graph.call("rms_norm", [x, gain])
        x = graph.call("fused_gemm_epilogue", [x, up], {"activation": "gelu"})
        x = graph.annotate(graph.call("matmul", [x, down]), "S(0),S(1)")
    graph.output(x)
    return sw.propagate(graph)


def resident(field: str) -> int:
    found = re.search(field + r":\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def on_all_ranks(spec: sw.TensorSpec) -> int:
    return 4 * sum(int(np.prod(spec.local_shape(rank))) for rank in range(MESH.size))


def main() -> None:
    quick = parser(__doc__).parse_args().quick
    plan = training_step(*((8, 8, 16) if quick else (2560, 2560, 12288)))
    before = resident("VmRSS")
    arrays = [np.full(spec.shape, 0.01, np.float32) for spec in plan.given]
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    sw.run(plan, arrays)
    peak = resident("VmHWM") - before
    live = plan.memory_bytes * MESH.size
    every = sum(map(on_all_ranks, [*plan.given, *(step.target for step in plan.steps)]))
    columns = ["measured peak", "live shards at their peak", "ratio", "if nothing were freed"]
    table("Memory of a run with its inputs and results, in MiB", "steps", *columns)
    cells = [figure(size / 2**20) for size in (peak, live, every)]
    row(len(plan.steps), *cells[:2], figure(peak / live), cells[2])


if __name__ == "__main__":
    main()
