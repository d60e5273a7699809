"""Writes the JSON Schema and the README's picture again. Run it with .venv/bin/python.

With --fixtures it also writes the fixtures of the current format_version. Those of a version
that has been released must never change.
"""

import sys
from pathlib import Path

import shardwise as sw
from shardwise import _core
from shardwise._documents import content, to_document

ROOT = Path(__file__).resolve().parent.parent


def on_a_fixed_node(report):
    """So that a fixture does not depend on the machine that wrote it."""
    fields = content(to_document(report))
    fields["setup"] |= {
        "versions": {"system": "Linux", "python": "3.10.0"},
        "hosts": ["node0"],
        "settings": {"kernels": "basic"},
        "command": "shardwise verify claim.json",
    }
    return fields


def fixtures():
    mesh = sw.Mesh({"dp": 2, "tp": 2}, process_ids=[3, 2, 1, 0])
    x = sw.TensorSpec([5, 6], mesh, ["dp", "tp"], "bfloat16")
    y = sw.TensorSpec([6, 4], mesh, ["tp", None], "bfloat16")
    bias = sw.TensorSpec([4], mesh, dtype="bfloat16")
    peak = sw.TensorSpec([5, 6], mesh, ["tp", None], "int64", partial=["dp"], reduce="max")
    cost = sw.CostModel([1e-5, 1e-6], [1e10, 1e11])
    request = {
        "op": "fused_gemm_epilogue",
        "inputs": [x, y, bias],
        "outputs": [{"dims_mapping": [["tp", "dp"], None]}],
        "attrs": {"activation": "relu"},
        "cost": cost,
    }
    graph = sw.Graph(mesh, backward=True, cost=cost)
    operands = [graph.input("x", x), graph.weight("w", y)]
    product = graph.call("fused_gemm_epilogue", operands, {"activation": "relu"}, name="h")
    graph.output(graph.reshard(product, "S(0),R", name="out"))
    unreduced = sw.TensorSpec([5, 4], mesh, [0, -1], x.dtype)
    cluster = sw.Cluster("h100", cards=4)
    return {
        "mesh": mesh,
        "dist_attr": peak.dist_attr,
        "tensor_spec": peak,
        "request": request,
        "plan": sw.infer(request),
        "reshard_plan": sw.reshard(peak, sw.TensorSpec([5, 6], mesh, [None, "dp"], "int64")),
        "report": on_a_fixed_node(sw.check_claim("matmul", [x, y], [unreduced])),
        "graph": graph,
        "graph_plan": sw.propagate(graph),
        "cluster": sw.Cluster("p800", nodes=2, memory=64e9),
        "estimate": sw.estimate(sw.propagate(graph), cluster),
        "cluster_plan": sw.autoshard(graph, cluster, recompute="h"),
        "dump": sw.dump("matmul", [x, y], axes=["tp"], partial_inputs=False, cost=cost),
    }


def main():
    (ROOT / "proto/shardwise.schema.json").write_text(_core.json_schema())
    mesh = sw.Mesh({"dp": 2, "tp": 2})
    ends = [sw.TensorSpec.from_placements([8, 8], mesh, text) for text in ("S(0),P", "R,S(1)")]
    (ROOT / "docs/reshard.svg").write_text(sw.show(*ends).svg)
    if "--fixtures" in sys.argv:
        folder = ROOT / f"tests/python/io/fixtures/v{_core.FORMAT_VERSION}"
        folder.mkdir(parents=True, exist_ok=True)
        for name, value in fixtures().items():
            for suffix in (".json", ".pb"):
                sw.save(value, folder / (name + suffix))


if __name__ == "__main__":
    main()
