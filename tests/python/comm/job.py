"""What each process of a test job runs: job.py DEVICE PART...

Frameworks load slowly, so one job has many parts. Each part's result is saved as
PART.RANK.json as soon as it is known, since the last part may end the job.
"""

import itertools
import json
import os
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import shardwise as sw
from shardwise import _comm
from shardwise._arrays import numpy_dtype

sys.path.append(str(Path(__file__).parents[1] / "helpers"))
from effort import THOROUGH
from pipelines import arrays_for, in_two_stages, language_model, unpipelined

DEVICE = sys.argv[1]
RANK, SIZE = _comm.launch().rank, _comm.launch().size
MESH = sw.Mesh([2, 2] if SIZE == 4 else [SIZE])
LAST = SIZE - 1
REDUCTIONS = {
    "float64": ["sum", "avg"],
    "float32": ["sum", "avg", "max", "min", "prod"],
    "float16": ["sum"],
    "bfloat16": ["sum", "max"],
    "int32": ["sum", "max", "prod"],
    "int64": ["min"],
    "bool": ["any", "all"],
}


def spec(shape, placements, dtype="float32", mesh=MESH):
    return sw.TensorSpec.from_placements(shape, mesh, placements, dtype=dtype)


def compare_with_one_process(plans, device):
    """Runs each reshard here and on the host in one process, and verifies it here."""
    faults, methods, notes, wrong = [], set(), set(), set()
    for plan in plans:
        source = plan.given[0]
        values = np.random.default_rng(0).integers(0, 3, source.shape)
        arrays = [values.astype(numpy_dtype(source.dtype))]
        here, alone = sw.run(plan, arrays, device=device), sw.run(plan, arrays)
        report = sw.verify(plan, device=device)
        for kind, ways in report.coverage["methods"].items():
            methods.update(f"{kind}: {way}" for way in ways)
        notes.update(report.notes)
        wrong.update(report.faults)
        checks = {
            "shards": [s.tobytes() for s in here.shards[0]]
            == [s.tobytes() for s in alone.shards[0]],
            "bytes": here.received_bytes == alone.received_bytes
            and here.comm_bytes == plan.comm_bytes,
            str(report): report.ok != bool(report.faults) and not report.failed,
        }
        faults += [f"{what}: {plan.explain()}" for what, right in checks.items() if not right]
    return {
        "faults": faults,
        "methods": sorted(methods),
        "notes": sorted(notes),
        "wrong": sorted(wrong),
    }


def layout_pairs():
    """Shape [5, 3] gives uneven shards, and [1, 3] empty ones."""
    layouts = list(map(",".join, itertools.product(["R", "S(0)", "S(1)", "P(sum)"], repeat=2)))
    for i, (source, target) in enumerate(itertools.permutations(layouts, 2)):
        shape = [[5, 3], [1, 3], [4, 4]][i % 3]
        yield sw.reshard(spec(shape, source), spec(shape, target))
    yield sw.reshard(spec([4, 4], "S(0),S(1)"), spec([4, 4], "S(1),S(0)"))
    # Its shards are too large to ride along with a meeting.
    yield sw.reshard(spec([101, 67], "P(sum),S(1)"), spec([101, 67], "S(0),R"))
    fused = "S(0,split_factor=2),S(1,sections=[5,2])"
    for other in ("R,R", "S(1),S(0)", "P(sum),P(sum)", "S(0,split_factor=2),P(sum)"):
        yield sw.reshard(spec([6, 7], other), spec([6, 7], fused))
        yield sw.reshard(spec([6, 7], fused), spec([6, 7], other))
    for op, attrs in [
        ("roll", {"shifts": 2, "axis": 1}),
        ("pad", {"pad": [0, 0, 1, 2], "mode": "replicate"}),
    ]:
        plan = sw.infer_forward(op, [spec([1, 6, 7], "S(1),S(1)")], attrs)
        yield from (plan, sw.infer_grad(plan))


def reshards():
    return compare_with_one_process(layout_pairs(), sw.Device(DEVICE))


def mesh_pairs():
    """Disjoint meshes, overlapping ones, and two views of all four processes."""
    for first, second in [([9, 4], [5, 7]), ([0, 1], [3, 1, 2]), ([0, 1, 2, 3], [3, 2, 0, 1])]:
        ends = [sw.Mesh([len(ids)], process_ids=ids) for ids in (first, second)]
        for source, target in [("R", "S(1)"), ("P(sum)", "R"), ("S(0,split_factor=2)", "P(sum)")]:
            yield sw.reshard(spec([6, 7], source, mesh=ends[0]), spec([6, 7], target, mesh=ends[1]))


def transfers():
    return compare_with_one_process(mesh_pairs(), sw.Device(DEVICE))


def typed_reshards():
    for dtype, reductions in REDUCTIONS.items():
        moves = [("S(0),S(1)", "R,R"), ("S(0),R", "S(1),R"), ("S(0),S(1)", "S(1),S(0)")]
        for p in (f"P({reduce})" for reduce in reductions):
            moves += [(f"{p},R", "R,R"), (f"{p},{p}", "R,R"), (f"{p},{p}", "S(0),S(0)")]
        for source, target in moves:
            yield sw.reshard(spec([3, 5], source, dtype), spec([3, 5], target, dtype))


def dtypes():
    """On the host device, which has them all, so the engine gets host arrays."""
    return compare_with_one_process(typed_reshards(), sw.Device("host"))


def poor_engine():
    """An engine that has nothing but the all-gather of int32. It must be the first part."""
    from shardwise._comm.engine import Engine

    run = Engine.run

    def refuse(self, primitive, group, reduce, peer, sent, *rest):
        if primitive != "all_gather" or sent.dtype != np.int32:
            raise NotImplementedError(primitive)
        run(self, primitive, group, reduce, peer, sent, *rest)

    moves = [("S(0)", "R"), ("S(0)", "S(1)"), ("P(sum)", "R"), ("P(sum)", "S(0)")]
    plans = [
        sw.reshard(spec(shape, source, "bfloat16"), spec(shape, target, "bfloat16"))
        for shape in ([5, 3], [1, 3])
        for source, target in moves
    ]
    with mock.patch.object(Engine, "run", refuse):
        return compare_with_one_process(plans, sw.Device("host"))


def sweep(op, device):
    report = sw.verify(op, device=sw.Device(device), mesh=MESH, shapes="small")
    return [report.ok, report.communicator, str(report)]


def sweeps():
    """A framework's kernels are slow, and have a whole sweep of their own in one process."""
    ops = ["matmul", *["rms_norm_grad", "fused_gemm_epilogue"] * THOROUGH]
    return [*(sweep(op, "host") for op in ops), sweep("rms_norm", DEVICE)]


def dispatches():
    """With 7 experts and 9 tokens, so that some ranks have fewer."""
    shapes = [[9, 4], [9, 2], [9, 2], [7, 6, 4], [7, 4, 3], [9, 4]]
    specs = [spec(s, "S(0),S(0)", "int64" if i == 1 else "float32") for i, s in enumerate(shapes)]
    reports = [
        sw.verify(sw.infer_forward(op, specs[:count], strategy=strategy), device=sw.Device(device))
        for op, count, strategy, device in [
            ("experts", 5, "t@e/t@e", DEVICE),
            ("experts_grad", 6, "f/t@e", "host"),
        ]
    ]
    return [[report.ok, report.coverage["collectives"]["dispatch"]] for report in reports]


def pipeline():
    """2 stages and 4 micro-batches, with a weight that both stages read."""
    graph, device = language_model(), sw.Device(DEVICE)
    plan = in_two_stages(graph, sw.Mesh([2]), sw.Mesh([2], process_ids=[2, 3]), microbatches=4)
    arrays = arrays_for(plan)
    result = sw.run(plan, arrays, device=device)
    expected = unpipelined(graph, arrays)
    return {
        "errors": {
            name: float(abs(result.outputs[name] - x).max()) for name, x in expected.items()
        },
        "bytes": [result.comm_bytes, plan.comm_bytes],
        "report": str(sw.verify(plan, device=sw.Device("host"))),
    }


def run_matmul(device):
    """A kernel, and then an all-reduce."""
    mesh = sw.Mesh([SIZE])
    inputs = [spec([2, 8], "S(1)", mesh=mesh), spec([8, 2], "S(0)", mesh=mesh)]
    plan = sw.infer_forward("matmul", inputs, outputs=[spec([2, 2], "R", mesh=mesh)])
    return sw.run(plan, [np.ones([2, 8]), np.ones([8, 2])], device=device).outputs[0].tolist()


def error_of(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"
    return None


@contextmanager
def last_ranks_kernels_do(effect):
    from shardwise._frameworks.device import FrameworkDevice

    launch = (lambda *_: effect()) if RANK == LAST else FrameworkDevice.launch
    with mock.patch.object(FrameworkDevice, "launch", launch):
        yield


def device_lacking_kernels_on_last_rank():
    from shardwise._frameworks.device import FrameworkDevice

    make = FrameworkDevice.__init__

    def make_poor(self, *arguments, **keywords):
        make(self, *arguments, **keywords)
        if RANK == LAST:
            self.kernels = {}

    with mock.patch.object(FrameworkDevice, "__init__", make_poor):
        return sw.Device(DEVICE)


def errors():
    device = sw.Device(DEVICE)
    found = {"mesh": error_of(sw.verify, "matmul", device=device, mesh=[2, 3])}
    with last_ranks_kernels_do(mock.Mock(side_effect=OSError("the card fell off the bus"))):
        found["device"] = error_of(run_matmul, device)
    found["kernel"] = error_of(run_matmul, device_lacking_kernels_on_last_rank())
    plan = sw.reshard(spec([4], "S(0),R" if RANK == LAST else "R,S(0)"), spec([4], "R,R"))
    found["plans"] = error_of(sw.verify, plan, device=device)
    found["afterwards"] = run_matmul(device)
    return found


def lose_last_rank(effect, timeout):
    run_matmul(sw.Device(DEVICE))  # Whatever is slow only once must not use up the time-out.
    device = sw.Device(DEVICE, timeout=timeout)
    with last_ranks_kernels_do(effect):
        run_matmul(device)


def die():
    lose_last_rank(lambda: signal.raise_signal(signal.SIGKILL), timeout=None)


def hang():
    lose_last_rank(lambda: time.sleep(3600), timeout=3)


def freeze():
    lose_last_rank(lambda: os.kill(os.getpid(), signal.SIGSTOP), timeout=3)


def leave():
    device = sw.Device(DEVICE)
    if RANK != LAST:
        run_matmul(device)


for part in sys.argv[2:]:
    Path(f"{part}.{RANK}.json").write_text(json.dumps(globals()[part]()))
