"""A step of a Llama on 2 CPU processes: by `parallelize`, by DTensor and by FSDP2 in the same
layouts, and beside its estimate on the calibrated machine."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from measure import figure, parser, row, table

import shardwise as sw

RANKS, BATCH, SEQ = 2, 4, 256
SIZES = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
COLUMNS, ROWS = ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], ["o_proj", "down_proj"]


def on_each_rank(cluster: sw.Cluster, layers: int, rounds: int) -> None:
    import torch
    import torch.distributed as dist
    import transformers
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def llama() -> Any:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=2048, num_hidden_layers=layers, **SIZES)
        return transformers.LlamaForCausalLM(config).train()

    def step_of(model: Any, ids: Any) -> Callable[[], None]:
        def step() -> None:
            model.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()

        return step

    mesh, ours, theirs = init_device_mesh("cpu", (RANKS,)), sw.Mesh([RANKS]), {}
    model, ids = llama(), torch.randint(2048, (BATCH, SEQ if rounds > 1 else 8))
    graph = sw.import_model(model, {"input_ids": ids, "labels": ids})
    styles = dict.fromkeys(COLUMNS, ColwiseParallel) | dict.fromkeys(ROWS, RowwiseParallel)
    named = {n: styles[n.rpartition(".")[2]]() for n, _ in model.named_modules() if "_proj" in n}
    theirs["tensor parallel"] = "DTensor", step_of(parallelize_module(model, mesh, named), ids)
    model = llama()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    theirs["fully sharded"] = "FSDP2", step_of(model, ids.chunk(RANKS)[dist.get_rank()])

    split = {f"*.{name}.weight": "S(0)" for name in COLUMNS} | {
        f"*.{name}.weight": "S(1)" for name in ROWS
    }
    data = {"input_ids": "S(0)", "labels": "S(0)"}
    by_batch = {"stationary": {0: "activations"}}
    graphs = {
        "tensor parallel": graph.on(ours, {"*": "R"} | split, stationary={0: "weights"}),
        "fully sharded": graph.on(ours, data | {"*.weight": "S(0)"}, regather=True, **by_batch),
    }
    plans = {name: sw.propagate(one) for name, one in graphs.items()}
    if rounds > 1:
        plans["data parallel"] = sw.propagate(graph.on(ours, data | {"*.weight": "R"}, **by_batch))
        plans["searched"] = sw.autoshard(graph, cluster)
        plans["searched, recomputing"] = sw.autoshard(graph, cluster, recompute="model.layers.*")
        plans["searched, 2 micro-batches"] = sw.autoshard(graph, cluster, stages=1, microbatches=2)
    steps = {name: step_of(sw.parallelize(llama(), plan), ids) for name, plan in plans.items()}
    steps |= dict(theirs.values())
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + 1):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        taken = {name: statistics.median(own[1:]) for name, own in times.items()}
        table(
            "Forward and backward, in ms",
            "plan",
            "ours",
            "estimated",
            "error",
            "peer",
            "its time",
            "ratio",
        )
        for name, plan in plans.items():
            estimate, peer = sw.estimate(plan, cluster).seconds, theirs.get(name, [""])[0]
            beside = (
                [figure(1e3 * taken[peer]), figure(taken[peer] / taken[name])] if peer else ["", ""]
            )
            row(
                name,
                figure(1e3 * taken[name]),
                figure(1e3 * estimate),
                f"{estimate / taken[name] - 1:+.0%}",
                peer,
                *beside,
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    quick = parser(__doc__).parse_args().quick
    if "LOCAL_RANK" in os.environ:
        cluster = sw.Cluster("a100", cards=RANKS) if quick else sw.load(os.environ["CLUSTER"])
        on_each_rank(cluster, *((1, 1) if quick else (2, 15)))
        sys.exit()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nproc-per-node={RANKS} --master-addr=127.0.0.1 --master-port={port}"
    options += " --local-addr=127.0.0.1"
    launcher = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "cluster.json")
        calibrate = ["-m", "shardwise", "calibrate", "--device", "torch:cpu", "-o", path]
        settings = os.environ | {
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "CLUSTER": path,
        }
        if not quick:
            subprocess.run(
                [*launcher, *calibrate], env=settings, check=True, stdout=subprocess.DEVNULL
            )
        subprocess.run([*launcher, __file__, *sys.argv[1:]], env=settings, check=True)
