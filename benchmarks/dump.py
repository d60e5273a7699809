"""Times the dump of one Llama-3 8B layer, beside DTensor's redistribute_cost on the same pairs.

DTensor runs in this process on a fake process group. It is timed on a seeded sample of the
pairs, with its caches cold, as they are when a planner builds its tables.
"""

import os
import random
import tempfile
import time

import torch
from dtensor import device_mesh
from measure import parser
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor._collective_utils import redistribute_cost
from torch.distributed.tensor._dtensor_spec import DTensorSpec, ShardOrderEntry, TensorMeta

import shardwise as sw

BATCH, SEQUENCE, HIDDEN, KV, MLP = 64, 8192, 4096, 1024, 14336
FILTERS = {"even_only": True, "partial_inputs": False, "all_axis_orders": False}


def layer(mesh):
    def request(name, op, *shapes):
        inputs = [{"shape": shape, "dtype": "bfloat16"} for shape in shapes]
        return {"name": name, "op": op, "mesh": mesh, "inputs": inputs}

    def linear(name, k, n):
        return request(name, "matmul", [BATCH, SEQUENCE, k], [k, n])

    def norm(name):
        return request(name, "rms_norm", [BATCH, SEQUENCE, HIDDEN], [HIDDEN])

    attention = [("q", HIDDEN), ("k", KV), ("v", KV), ("o", HIDDEN)]
    return [
        norm("attention_norm"),
        *(linear(name, HIDDEN, n) for name, n in attention),
        norm("mlp_norm"),
        linear("gate", HIDDEN, MLP),
        linear("up", HIDDEN, MLP),
        linear("down", MLP, HIDDEN),
    ]


def best_of_three(work):
    times = []
    for _ in range(3):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def entries(dump):
    return sum(len(tensor["layouts"]) ** 2 for tensor in dump["tensors"])


def report(label, mesh, **options):
    """Prints a row, and returns the dump with the seconds that it took to build."""
    seconds, dump = best_of_three(lambda: sw.dump(layer(mesh), **options))
    cells = []
    with tempfile.TemporaryDirectory() as folder:
        for name in ("dump.json", "dump.pb"):
            path = os.path.join(folder, name)
            writing, _ = best_of_three(lambda path=path: sw.save(dump, path))
            cells.append(f"{os.path.getsize(path) / 1e6:.1f} MB, {writing:.2f} s")
    strategies = sum(len(op["strategies"]) for op in dump["ops"])
    print(
        f"| {label} | {strategies:,} | {entries(dump):,} | {seconds:.2f} s | {' | '.join(cells)} |"
    )
    return dump, seconds


def dtensor_seconds_a_pair(dump, mesh, samples):
    def spec(tensor, index):
        layout = dump["layouts"][index]
        placements = [
            Partial() if a in layout["partial"] else Replicate() for a in range(mesh.ndim)
        ]
        order = []
        for dim, axes in enumerate(layout["dims_mapping"]):
            order += [ShardOrderEntry(dim, tuple(axes))] if axes else []
            for axis in axes:
                placements[axis] = Shard(dim)
        meta = torch.empty(tensor["shape"], dtype=getattr(torch, tensor["dtype"]), device="meta")
        meta = TensorMeta(meta.shape, meta.stride(), meta.dtype)
        return DTensorSpec(mesh, tuple(placements), meta, shard_order=tuple(order))

    rng = random.Random(0)
    weights = [len(tensor["layouts"]) ** 2 for tensor in dump["tensors"]]
    pairs = [
        [spec(tensor, rng.choice(tensor["layouts"])) for _ in range(2)]
        for tensor in rng.choices(dump["tensors"], weights, k=samples)
    ]
    refused = 0
    start = time.perf_counter()
    for source, target in pairs:
        try:
            redistribute_cost(source, target)
        except (AssertionError, RuntimeError):
            refused += 1
    seconds = time.perf_counter() - start
    return seconds / samples, refused


def main():
    quick = parser(__doc__).parse_args().quick
    samples = 2 if quick else 1000
    small = {"tp": 2} if quick else {"dp": 4, "cp": 2, "tp": 8}
    large = {"dp": 8, "fsdp": 8, "cp": 2, "tp": 8}
    cost = {"latency": 1e-5, "bandwidth": {"dp": 25e9, "cp": 25e9, "tp": 300e9}}
    name = "x".join(map(str, small.values()))
    print("\n| Mesh | Strategies | Matrix entries | Build | JSON | Binary |\n" + "|---" * 6 + "|")
    compared = {
        "all layouts": report(name, small),
        "one axis order": report(f"{name}, one axis order", small, all_axis_orders=False),
    }
    if not quick:
        report(f"{name}, in seconds", small, cost=cost)
        report("8x8x2x8, three filters", large, **FILTERS)
    print()
    for label, (dump, seconds) in compared.items():
        with device_mesh(dump["mesh"]["shape"]) as mesh:
            theirs, refused = dtensor_seconds_a_pair(dump, mesh, samples)
        ours = seconds / entries(dump)
        print(
            f"{label}: DTensor {theirs * 1e6:,.0f} us a pair ({refused} of {samples} refused); "
            f"the whole dump {ours * 1e6:.2f} us a pair; {theirs / ours:,.0f} times faster"
        )


if __name__ == "__main__":
    main()
