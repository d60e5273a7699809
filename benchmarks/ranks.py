"""Times plans without communication on 8 ranks in one process, beside the unsharded run.

The sizes are those of ERNIE-4.5-VL's dense MLP. A third side runs each rank's
shards as an op of their own, cut beforehand, which shows what the smaller kernels alone cost.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from measure import figure, in_turn, parser, row, seconds, table

import shardwise as sw

MESH = sw.Mesh({"dp": 2, "tp": 4})


def compare(op: str, inputs: list[tuple[list[int], str]], quick: bool, **attrs: object) -> None:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape, _ in inputs]
    specs = [sw.TensorSpec.from_placements(shape, MESH, layout) for shape, layout in inputs]
    sharded = sw.infer_forward(op, specs, attrs)
    assert sharded.comm_bytes == 0

    def alone(operands: list[Any]) -> tuple[sw.Plan, list[Any]]:
        specs = [sw.TensorSpec(array.shape, sw.Mesh([1])) for array in operands]
        return sw.infer_forward(op, specs, attrs), operands

    def shards(rank: int) -> list[Any]:
        pairs = zip(arrays, specs, strict=True)
        return [np.ascontiguousarray(array[spec.local_slices(rank)]) for array, spec in pairs]

    def timer(*runs: tuple[sw.Plan, list[Any]]) -> Callable[[], float]:
        repeats = range(1 if op != "rms_norm" else 20)
        return lambda: 1e3 * min(seconds(lambda: [sw.run(*run) for run in runs]) for _ in repeats)

    by_rank = [alone(shards(rank)) for rank in range(MESH.size)]
    sides = [timer((sharded, arrays)), timer(alone(arrays)), timer(*by_rank)]
    eight, one, _ = times = in_turn(sides, 1 if quick else 5)
    layouts = "; ".join(layout for _, layout in inputs)
    row(op, inputs[0][0][0], layouts, *map(figure, times), figure(eight / one))


def main() -> None:
    quick = parser(__doc__).parse_args().quick
    hidden, mlp = (8, 16) if quick else (2560, 12288)
    columns = ["8 ranks", "unsharded", "8 ops", "8 ranks over unsharded"]
    table("Without communication, on mesh 2x4, in ms", "op", "tokens", "inputs", *columns)
    for tokens in [8] if quick else [256, 2048]:
        x, w = [tokens, hidden], [hidden, mlp]
        for layouts in [
            ("S(0),R", "R,S(1)", "R,S(0)"),
            ("R,R", "S(1),S(1)", "S(0),S(0)"),
            ("S(0),S(0)", "R,R", "R,R"),
        ]:
            inputs = list(zip([x, w, [mlp]], layouts, strict=True))
            compare("fused_gemm_epilogue", inputs, quick, activation="gelu")
        compare("rms_norm", [(x, "S(0),S(0)"), ([hidden], "R,R")], quick)


if __name__ == "__main__":
    main()
