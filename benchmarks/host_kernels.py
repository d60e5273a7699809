"""Times the host's fused_gemm_epilogue and rms_norm beside NumPy and PyTorch, through sw.run.

The sizes are those of ERNIE-4.5-VL's MLPs. Every side gets all the CPUs, and allocates its
results. PyTorch has no kernel for rms_norm's gradient on a CPU, so that one comes from autograd.
"""

import time
from collections.abc import Callable
from typing import Any

import ml_dtypes  # noqa: F401 (it teaches NumPy "bfloat16")
import numpy as np
import torch
from measure import figure, in_turn, parser, row, seconds, table
from scipy.special import ndtr
from torch.nn import functional

import shardwise as sw

Array = Any
ATEN = torch.ops.aten
BLOCKS = {"language": (2560, 12288), "vision": (1280, 5120)}  # Hidden size and MLP size.
RNG = np.random.default_rng(0)


def draw(shape: list[int], dtype: str = "float32") -> Array:
    return (RNG.standard_normal(shape, np.float32) / 4).astype(dtype)


def as_tensors(arrays: list[Array]) -> list[Any]:
    return [
        None
        if a is None
        else torch.from_numpy(a.astype("float32")).to(getattr(torch, str(a.dtype)))
        for a in arrays
    ]


def runner(op: str, arrays: list[Array], **attrs: object) -> Callable[[], object]:
    mesh = sw.Mesh([1])
    specs = [None if a is None else sw.TensorSpec(a.shape, mesh, dtype=a.dtype) for a in arrays]
    plan = sw.infer_forward(op, specs, attrs)
    return lambda: sw.run(plan, arrays)


def milliseconds(works: list[Callable[[], object]], quick: bool, repeats: int) -> list[float]:
    def best(work: Callable[[], object]) -> float:
        # A library's threads spin for a while after a call, and would slow the next side.
        time.sleep(0 if quick else 0.15)
        return 1e3 * min(seconds(work) for _ in range(1 if quick else repeats))

    return in_turn([lambda work=work: best(work) for work in works], 1 if quick else 5)


def numpy_linear(x: Array, y: Array, bias: Array, gelu: bool) -> object:
    pre = x @ y
    pre += bias
    return (pre * ndtr(pre), pre) if gelu else pre


def torch_linear(x: Any, y: Any, bias: Any, gelu: bool) -> object:
    pre = torch.addmm(bias, x, y)
    return (functional.gelu(pre), pre) if gelu else pre


def numpy_linear_grad(x: Array, y: Array, pre: Array, grad: Array) -> object:
    if pre is not None:
        grad = grad * (ndtr(pre) + pre * np.exp(pre * pre / -2) * (2 * np.pi) ** -0.5)
    return grad @ y.T, x.T @ grad, grad.sum(0)


def torch_linear_grad(x: Any, y: Any, pre: Any, grad: Any) -> object:
    if pre is not None:
        grad = ATEN.gelu_backward(grad, pre)
    return grad @ y.T, x.T @ grad, grad.sum(0)


def linear(m: int, k: int, n: int, gelu: bool, quick: bool) -> None:
    forward = [draw([m, k]), draw([k, n]), draw([n])]
    backward = [*forward[:2], draw([m, n]) if gelu else None, draw([m, n])]
    tensors, grad_tensors = as_tensors(forward), as_tensors(backward)
    activation = "gelu" if gelu else "none"
    for name, works in {
        "forward": [
            runner("fused_gemm_epilogue", forward, activation=activation),
            lambda: numpy_linear(*forward, gelu),
            lambda: torch_linear(*tensors, gelu),
        ],
        "gradient": [
            runner("fused_gemm_epilogue_grad", backward, activation=activation),
            lambda: numpy_linear_grad(*backward),
            lambda: torch_linear_grad(*grad_tensors),
        ],
    }.items():
        ours, *peers = times = milliseconds(works, quick, 2)
        row(f"{m}, {k}, {n}", activation, name, *map(figure, times), figure(min(peers) / ours))


def norm(shape: list[int], dtype: str, quick: bool) -> None:
    x, weight, grad = draw(shape, dtype), draw(shape[1:], dtype), draw(shape, dtype)
    inv_var = np.ones(shape[:1], np.float32)
    tx, tweight, tgrad = as_tensors([x, weight, grad])
    leaves = [tx.clone().requires_grad_(), tweight.clone().requires_grad_()]
    out = functional.rms_norm(leaves[0], shape[1:], leaves[1], 1e-6)
    copy = torch.empty_like(tx)
    for name, tensors, works in [
        (
            "forward",
            2,
            [
                runner("rms_norm", [x, weight]),
                lambda: functional.rms_norm(tx, shape[1:], tweight, 1e-6),
            ],
        ),
        (
            "gradient",
            3,
            [
                runner("rms_norm_grad", [x, weight, inv_var, grad]),
                lambda: torch.autograd.grad(out, leaves, tgrad, retain_graph=True),
            ],
        ),
    ]:
        ours, theirs, copying = milliseconds([*works, lambda: copy.copy_(tx)], quick, 10)
        # A copy moves two tensors.
        share = copying * tensors / 2 / ours
        ratio = figure(theirs / ours)
        row(shape, dtype, name, figure(ours), figure(theirs), ratio, f"{share:.0%}")


def main() -> None:
    quick = parser(__doc__).parse_args().quick
    tokens, blocks = (4, [(8, 16)]) if quick else (256, list(BLOCKS.values()))
    columns = ["Shardwise", "NumPy", "PyTorch", "the faster over ours"]
    table("fused_gemm_epilogue in float32, in ms", "m, k, n", "activation", "pass", *columns)
    for hidden, mlp in blocks:
        linear(tokens, hidden, mlp, True, quick)
        linear(tokens, mlp, hidden, False, quick)
    columns = ["Shardwise", "PyTorch", "PyTorch over ours", "of a copy's speed"]
    table("rms_norm, in ms", "shape", "dtype", "pass", *columns)
    for shape in [[4, 8]] if quick else [[256, 2560], [2048, 4096]]:
        for dtype in ("float32", "bfloat16"):
            norm(shape, dtype, quick)


if __name__ == "__main__":
    main()
