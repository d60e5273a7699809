"""Plans all of ERNIE-4.5-VL-28B-A3B for one node of 8 cards, and verifies a shrunken copy.

It starts with the three core ops, at that model's sizes. It needs no framework and no card.
"""

import argparse
import sys

from ernie_vl import Config, Ernie, Job, by_the_recipe

import shardwise as sw

MESH = sw.Mesh({"dp": 2, "tp": 4})
TOKENS = 256


def core_ops() -> list[sw.Plan]:
    """The dense MLP. Only the layouts of the tokens and of the weights are given."""
    hidden, mlp = Config().hidden, Config().mlp

    def spec(shape: list[int], *dims_mapping: str | None) -> sw.TensorSpec:
        return sw.TensorSpec(shape, MESH, dims_mapping, Job().dtype)

    x = spec([TOKENS, hidden], "dp", "tp")
    norm = sw.infer_forward("rms_norm", [x, spec([hidden], "tp")])
    up = sw.infer_forward(
        "fused_gemm_epilogue",
        [norm.outputs["out"], spec([hidden, mlp], None, "tp"), spec([mlp], "tp")],
        {"activation": "gelu"},
    )
    weight = spec([mlp, hidden], "tp", None)
    return [norm, up, sw.infer_forward("matmul", [up.outputs["out"], weight], outputs=[x])]


def show(plan: sw.Plan) -> sw.Report:
    print(f"\n{plan.op}")
    for side, operands in [("in", plan.given), ("out", plan.outputs)]:
        for name, spec in operands.items():
            if spec is not None:
                shape = str(list(spec.shape))
                print(f"  {side:<5} {name:<14} {shape:<14} {', '.join(spec.placements)}")
    for step in plan.steps:
        if step.comm_bytes:
            axes = ",".join((MESH.names or ())[axis] for axis in step.axes)
            print(f"  step  {step.kind} of {step.tensor} over {axes}: {step.comm_bytes:,} bytes")
    report = sw.verify(plan, shrink=True)
    print("  check", str(report).splitlines()[0], flush=True)
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    presets = ["p800", "a100", "h100", "h200"]
    parser.add_argument("--cluster", choices=presets, default="p800", help="(default: p800)")
    cluster = sw.Cluster(parser.parse_args().cluster)

    print("== The core ops on mesh dp=2,tp=4")
    print("R is replicated, S(d) splits dim d, and P(sum) is partial.")
    reports = [show(plan) for plan in core_ops()]

    print("\n== The whole model, with everything searched\n", flush=True)
    graph = Ernie(Config(), Job()).model()
    plan = sw.autoshard(graph, cluster)
    print(plan)

    print("\n== ERNIEKit's recipe, as estimated in the same way\n", flush=True)
    try:
        recipe = by_the_recipe(graph, cluster)
    except ValueError as error:
        print(error)
    else:
        print(str(recipe).partition("layouts:")[0])
        assert plan.estimate and recipe.estimate
        print(f"It takes {recipe.estimate.seconds / plan.estimate.seconds:.2f} times as long.")

    print("\n== A shrunken copy of our plan, run on 8 ranks in this process\n", flush=True)
    reports.append(sw.verify(plan, shrink=True))
    print(reports[-1])
    return 0 if all(reports) else 1


if __name__ == "__main__":
    sys.exit(main())
