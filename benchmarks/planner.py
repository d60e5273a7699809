"""The time, memory and gap of autoshard for real models, and HiGHS on the same problems."""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from highs import Program
from measure import figure, parser, row, table

import shardwise as sw

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"
CONFIG = EXAMPLES / "configs/llama3_8b.json"
SEQ = 8192
LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
# HiGHS gets this many times what autoshard took, and this much memory.
PATIENCE, MOST_BYTES = 300, 16 << 30


def imported(folder: str, layers: int, batch: int, large: bool) -> Path:
    path = Path(folder, f"{layers}-{batch}.pb")
    if not path.exists():
        config = json.loads(CONFIG.read_text()) | {"num_hidden_layers": layers}
        Path(folder, "config.json").write_text(json.dumps(config | LARGE if large else config))
        sw.save(sw.import_model(folder, batch=batch, seq=SEQ, dtype="bfloat16"), path)
    return path


def peak_mb() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1e3


def by_us(
    path: Path, mesh: list[int] | None, cluster: sw.Cluster, microbatches: int | None = None
) -> tuple[Any, ...]:
    graph = sw.load(path).on(mesh and sw.Mesh(mesh))
    start = time.perf_counter()
    plan = sw.autoshard(graph, cluster, microbatches=microbatches)
    taken, step = time.perf_counter() - start, plan.estimate.seconds
    return taken, peak_mb(), step, 1 - plan.lower_bound / step, arrangement(plan)


def by_highs(
    path: Path, mesh: list[int], cluster: sw.Cluster, step: float, limit: float
) -> tuple[float | None, str]:
    """Its seconds, without those of writing the program, and what it found."""
    if (limits := resource.getrlimit(resource.RLIMIT_AS))[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, limits[1]))
    try:
        # It has one peak of memory to keep to, so its problem is if anything easier.
        program = Program(sw._core.StepProblem(sw.load(path).on(sw.Mesh(mesh)), cluster))
        plan = program.solve(cluster.memory, step, mip_rel_gap=0.01, time_limit=limit)
    except MemoryError:
        return None, f"out of {MOST_BYTES >> 30} GB"
    if plan is None:
        return program.seconds, "no plan"
    theirs = sw.estimate(plan, cluster)
    return program.seconds, f"{theirs.seconds / step:.3f}{'' if theirs.fits else ', too large'}"


def alone(work: Callable[..., Any], *arguments: object) -> Any:
    """In a fresh process, so that its peak of memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def text(mesh: Any) -> str:
    return "x".join(map(str, mesh))


def arrangement(plan: sw.Plan) -> str:
    counts = {"stages": len(plan.stages), "chunks": plan.chunks, "micro-batches": plan.microbatches}
    return ", ".join([text(plan.mesh.shape), *(f"{n} {of}" for of, n in counts.items() if n > 1)])


def median(name: str, batch: int, path: Path, mesh: list[int] | None, cluster: sw.Cluster) -> float:
    taken, peak, step, gap, found = sorted(alone(by_us, path, mesh, cluster) for _ in "abc")[1]
    where, cards = f"{'given' if mesh else 'found'} {found}", cluster.nodes * cluster.cards
    row(name, batch, cards, where, *map(figure, (taken, peak, step)), f"{gap:.2%}")
    return step


def with_experts(folder: str) -> None:
    sys.path.append(str(EXAMPLES))
    from ernie_vl import Config, Ernie, Job, by_the_recipe

    path = Path(folder, "experts.pb")
    deepseek = EXAMPLES / "configs/deepseek_v3.json"
    sw.save(sw.import_model(deepseek, batch=4096, seq=4096, dtype="bfloat16"), path)
    median("DeepSeek-V3, sequences of 4,096", 4096, path, None, sw.Cluster("h100", nodes=256))
    graph, node = Ernie(Config(), Job()).model(), sw.Cluster("p800")
    sw.save(graph, path)
    ours = median("ERNIE-4.5-VL-28B-A3B on P800s", Job().batch, path, None, node)
    theirs = by_the_recipe(graph, node).estimate.seconds
    print(f"\nERNIEKit's recipe takes {figure(theirs)} s a step, {theirs / ours:.2f} times ours.")


def reach(folder: str) -> None:
    columns = ["model", "batch", "cards", "mesh", "seconds", "MB", "a step, s", "gap"]
    table(f"autoshard from an imported graph, with sequences of {SEQ:,}", *columns)
    for name, layers, batch, nodes, mesh, memory in [
        ("8B", 32, 16, 8, [8, 8], 80e9),
        ("8B", 32, 128, 8, [8, 8], 80e9),
        ("8B", 32, 16, 8, None, 80e9),
        ("8B", 32, 128, 8, None, 80e9),
        ("70B", 80, 1024, 128, None, 80e9),
        ("8B with ten times the layers and memory", 320, 128, 8, [8, 8], 800e9),
    ]:
        path = imported(folder, layers, batch, name == "70B")
        median(name, batch, path, mesh, sw.Cluster("h100", nodes=nodes, memory=memory))
    with_experts(folder)


def beside_highs(folder: str, cases: list[tuple[int, int, list[int]]]) -> None:
    columns = ["layers", "batch", "mesh", "autoshard, s", "HiGHS, s", "ratio", "its step over ours"]
    table("Llama-3 8B on 64 cards, to a gap of 1%", *columns)
    cluster = sw.Cluster("h100", nodes=8)
    for layers, batch, mesh in cases:
        path = imported(folder, layers, batch, large=False)
        taken, _, step, *_ = alone(by_us, path, mesh, cluster, 1)
        theirs, found = alone(by_highs, path, mesh, cluster, step, PATIENCE * taken)
        times = [figure(theirs), figure(theirs / taken)] if theirs else ["", ""]
        row(layers, batch, text(mesh), figure(taken), *times, found)


if __name__ == "__main__":
    quick = parser(__doc__).parse_args().quick
    with tempfile.TemporaryDirectory() as scratch:
        if quick:
            beside_highs(scratch, [(0, 128, [64])])
        else:
            reach(scratch)
            sizes = [(32, 128, [64]), (1, 16, [8, 8]), (32, 16, [8, 8]), (32, 128, [8, 8])]
            beside_highs(scratch, sizes)
