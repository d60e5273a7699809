"""Times whole runs on a device beside the host, with the upload of inputs and download of results.

The sizes are those of an MLP of ERNIE-4.5-VL's vision tower.
"""

from functools import partial

import ml_dtypes  # noqa: F401 (it teaches NumPy "bfloat16")
import numpy as np
from measure import figure, in_turn, parser, row, seconds, table

import shardwise as sw


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("device")
    args = arguments.parse_args()
    device = sw.Device(args.device)
    m, k, n = (4, 8, 16) if args.quick else (256, 1280, 5120)
    # Each input's shape, and the dim that the ranks split. All three ops then need a reduction.
    product = [([m, k], [None, 0]), ([k, n], [0, None])]
    calls = [
        ("matmul", product, {}),
        ("fused_gemm_epilogue", [*product, ([n], [None])], {"activation": "gelu"}),
        ("rms_norm", [([8 * m, k], [None, 0]), ([k], [0])], {}),
    ]
    random = np.random.default_rng(0)
    columns = ["op", "first input", "dtype", "ranks", device.name, "host", "host over it"]
    table(f"sw.run on {', '.join(device.cards)}, in ms", *columns)
    for dtype in ("float32", "bfloat16"):
        for op, inputs, attrs in calls:
            arrays = [random.standard_normal(s, np.float32).astype(dtype) for s, _ in inputs]
            for ranks in (1, 4):
                specs = [
                    sw.TensorSpec(s, sw.Mesh([ranks]), dims, dtype=dtype) for s, dims in inputs
                ]
                work = partial(sw.run, sw.infer_forward(op, specs, attrs), arrays)
                sides = [partial(seconds, partial(work, device=d)) for d in (device, sw.Device())]
                ours, host = in_turn(sides, 1 if args.quick else 5)
                figures = map(figure, (1e3 * ours, 1e3 * host, host / ours))
                row(op, inputs[0][0], dtype, ranks, *figures)


if __name__ == "__main__":
    main()
