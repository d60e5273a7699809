"""Times plans without communication on 8 ranks in one process, beside the unsharded run.

The sizes are those of the language block of examples/ernie_mlp.py.
"""

import numpy as np
from measure import against, figure, in_turn, parser, row, seconds, table

import shardwise as sw

MESH = sw.Mesh({"dp": 2, "tp": 4})


def compare(op: str, inputs: list[tuple[list[int], str]], quick: bool, **attrs: object) -> None:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape, _ in inputs]
    specs = [sw.TensorSpec.from_placements(shape, MESH, layout) for shape, layout in inputs]
    sharded = sw.infer_forward(op, specs, attrs)
    whole = sw.infer_forward(op, [sw.TensorSpec(a.shape, sw.Mesh([1])) for a in arrays], attrs)
    assert sharded.comm_bytes == 0

    def best(plan: sw.Plan) -> float:
        return 1e3 * min(seconds(lambda: sw.run(plan, arrays)) for _ in range(3))

    eight, one = in_turn([lambda: best(sharded), lambda: best(whole)], 1 if quick else 3)
    layouts = "; ".join(layout for _, layout in inputs)
    ratio = against(eight / one, 1.15, at_most=True)
    row(op, inputs[0][0][0], layouts, figure(eight), figure(one), ratio)


def main() -> None:
    quick = parser(__doc__).parse_args().quick
    hidden, mlp = (8, 16) if quick else (2560, 12288)
    columns = ["8 ranks", "unsharded", "ratio"]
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
