"""Compares ways to shard one training step of a model that transformers knows.

python examples/compare_schemes.py                  # Llama-3 8B
python examples/compare_schemes.py config.json --dp 4 --tp 2
"""

import argparse
from collections import Counter
from pathlib import Path

import shardwise as sw

LLAMA = Path(__file__).parent / "configs" / "llama3_8b.json"
GB = 1e9


def schemes(graph: sw.Graph) -> dict[str, dict[str, object]]:
    """The arguments of Graph.on for each, given the graph under the model's own tp_plan."""
    plan = sw.propagate(graph)
    weights = [name.removesuffix(".grad") for name in plan.outputs.names[1:]]
    batch = dict.fromkeys(["input_ids", "labels"], "S(0),S(0)")
    only_weights_move = {"dp": "activations", "tp": "activations"}
    # Between the blocks, each card holds a part of the sequence.
    stream = ["*.embed_tokens", "*.o_proj", "*.down_proj", "*norm.grad"]
    return {
        "data": {
            "layouts": batch | dict.fromkeys(weights, "R,R"),
            "stationary": only_weights_move,
        },
        "tensor": {},
        "tensor+sequence": {"layouts": dict.fromkeys(stream, "S(0),S(1)")},
        "fully sharded": {
            "layouts": batch | dict.fromkeys(weights, "S(0),S(0)"),
            "stationary": only_weights_move,
            "regather": True,
        },
        "planner's choice": {"stationary": {}},
    }


def row(plan: sw.Plan) -> str:
    memory = sw.estimate(plan, sw.Cluster("h100", cards=plan.mesh.size)).memory_bytes
    moves = [step for step in plan.steps if step.comm_bytes]
    by_axes: Counter[tuple[int, ...]] = Counter()
    for step in moves:
        by_axes[step.axes] += step.comm_bytes
    traffic = [plan.comm_bytes, by_axes[(0,)], by_axes[(1,)], by_axes[0, 1]]
    return (
        "".join(f"{size / GB:13.2f}" for size in traffic)
        + f"{len(moves):13}{memory / GB:13.1f}{plan.flops / 1e12:13.1f}"
    )


def report(args: argparse.Namespace) -> None:
    mesh = sw.Mesh({"dp": args.dp, "tp": args.tp})
    sizes = {"batch": args.batch, "seq": args.seq, "dtype": args.dtype}
    graph = sw.import_model(args.model, mesh=mesh, layouts="tp_plan", **sizes)
    print(
        f"{sw.propagate(graph).parameters:,} parameters on dp={args.dp}, tp={args.tp}: "
        f"{args.batch} x {args.seq} tokens, {args.dtype}"
    )
    columns = ["traffic GB", "over dp", "over tp", "over both", "collectives", "memory GB"]
    print(f"  {'a device':16}" + "".join(f"{column:>13}" for column in [*columns, "TFLOPs"]))
    for name, changes in schemes(graph).items():
        try:
            print(f"  {name:16}{row(sw.propagate(graph.on(**changes)))}")
        except ValueError as error:
            print(f"  {name:16}does not apply: {error}")
    print(
        "\nThe planner's choice keeps the weights as tensor parallelism does, and may move them."
        "\nMemory counts weights, gradients, AdamW's state and activations."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default=LLAMA, help="a name, folder or config.json")
    parser.add_argument("--dp", type=int, default=2)
    parser.add_argument("--tp", type=int, default=4)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq", type=int, default=4096)
    parser.add_argument("--dtype", default="bfloat16")
    try:
        report(parser.parse_args())
    except (ImportError, OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
