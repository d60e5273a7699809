"""Times infer_forward from Python on many mesh axes, and on many devices.

Every call has a new shape and random layouts, and includes reading plan.comm_bytes.
"""

import random
import statistics
import time
from typing import Any

from measure import figure, parser, row, table

import shardwise as sw

# Each letter is a dim. Its size is drawn anew for each call.
CALLS: dict[str, tuple[list[str], dict[str, object]]] = {
    "matmul": (["mk", "kn"], {}),
    "fused_gemm_epilogue": (["bmk", "kn", "n"], {"activation": "gelu"}),
    "matmul_grad": (["bmk", "kn", "bmn"], {}),
    "rms_norm": (["bmh", "h", "h", "bmh"], {}),
}
KINDS = {
    "fitting": "each axis splits the same factor of every input",
    "conflicting": "each input is split at random",
    "partial": "as conflicting, with partial sums too",
    "pinned": "as partial, with an output pinned at random",
    "cost model": "as partial, with one axis ten times slower",
}
SLOW_MS = 10


def random_spec(
    rng: random.Random, shape: list[int], mesh: sw.Mesh, partial: bool
) -> sw.TensorSpec:
    places: list[list[int]] = [[] for _ in range(len(shape) + 2)]  # Dims, replicated, partial.
    for axis in rng.sample(range(len(mesh.shape)), len(mesh.shape)):
        rng.choice(places if partial else places[:-1]).append(axis)
    return sw.TensorSpec(shape, mesh, places[:-2], partial=places[-1])


def draw(rng: random.Random, op: str, kind: str, mesh: sw.Mesh, unit: int) -> dict[str, Any]:
    """The arguments of one call, with sizes that are multiples of `unit`."""
    operands, attrs = CALLS[op]
    axes = len(mesh.shape)
    sizes = {letter: unit * rng.randint(8, 64) for letter in sorted(set("".join(operands)))}
    if "b" in sizes:  # Three dims of the largest unit would overflow.
        sizes["b"] = min(sizes["b"], 4096)
    splits = rng.choices(list(sizes), k=axes)
    inputs = []
    for dims in operands:
        shape = [sizes[letter] for letter in dims]
        if kind == "fitting":
            mapping = [[a for a in range(axes) if splits[a] == letter] for letter in dims]
            inputs.append(sw.TensorSpec(shape, mesh, mapping))
        else:
            inputs.append(random_spec(rng, shape, mesh, partial=kind != "conflicting"))
    arguments: dict[str, Any] = {"op": op, "inputs": inputs, "attrs": attrs}
    if kind == "pinned":
        out = sw.infer_forward(op, [sw.TensorSpec(s.shape, mesh) for s in inputs], attrs).outputs[0]
        arguments["outputs"] = random_spec(rng, list(out.shape), mesh, partial=True)
    if kind == "cost model":
        fast = axes - 1
        arguments["cost"] = sw.CostModel([1e-5] + [1e-6] * fast, [1e10] + [1e11] * fast)
    return arguments


def milliseconds(kind: str, shape: list[int], calls: int, unit: int = 64) -> list[float]:
    """The CPU time of that many calls of each op."""
    rng, mesh = random.Random(0), sw.Mesh(shape)
    times = []
    for op in CALLS:
        for _ in range(calls):
            arguments = draw(rng, op, kind, mesh, unit)
            start = time.thread_time()
            _ = sw.infer_forward(**arguments).comm_bytes
            times.append((time.thread_time() - start) * 1e3)
    return times


def by_axes(calls: int) -> None:
    columns = ["median", "slowest", f"over {SLOW_MS} ms"]
    title = f"Search on axes of size 2, in ms a call, over {calls * len(CALLS)} calls"
    table(title, "inputs", "axes", *columns)
    for kind, meaning in KINDS.items():
        for axes in (5, 6):
            times = milliseconds(kind, [2] * axes, calls)
            slow = sum(time > SLOW_MS for time in times)
            name = f"{kind}: {meaning}" if axes == 5 else ""
            row(name, axes, figure(statistics.median(times)), figure(max(times)), slow)


def by_devices(calls: int) -> None:
    meshes = {"16 devices": [2, 2, 2, 2], "131,072 devices": [16, 16, 16, 32]}
    title = "The same conflicting calls on 4 axes, in µs: the median, then the slowest"
    table(title, "shards", *meshes, "ratio of medians")
    for shards, unit in [("even", 2**17), ("uneven", 2**17 + 1), ("uneven, some empty", 1001)]:
        runs = [milliseconds("conflicting", shape, calls, unit) for shape in meshes.values()]
        few, many = map(statistics.median, runs)
        cells = [f"{figure(statistics.median(t) * 1e3)} / {figure(max(t) * 1e3)}" for t in runs]
        row(shards, *cells, figure(many / few))


def main() -> None:
    calls = 1 if parser(__doc__).parse_args().quick else 100
    by_axes(calls)
    by_devices(calls)


if __name__ == "__main__":
    main()
