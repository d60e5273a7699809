"""Times infer_forward from Python beside DTensor's propagation, on meshes of 1 to 4 axes.

Each of our calls has a new shape, and includes reading plan.outputs. DTensor repeats one shape,
which is faster for it: its cache of whole answers is bypassed, or else hit.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from dtensor import device_mesh, spec_like
from measure import figure, in_turn, parser, row, seconds, table
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor._ops import single_dim_strategy

import shardwise as sw

ATEN = torch.ops.aten
PROPAGATOR = DTensor._op_dispatcher.sharding_propagator


class Work(NamedTuple):
    op: str
    # Each input's dims and its placements along four axes: data, row-parallel, column-parallel and
    # data again. A smaller mesh takes the first ones.
    inputs: list[tuple[str, str]]
    peer: Any
    arguments: Callable[..., tuple[Any, ...]]  # The peer's, from its specs of our inputs.


X = ("mk", "S(0) S(1) R S(0)")
FITTING = [X, ("kn", "R S(0) S(1) R")]
CONFLICTING = [X, ("kn", "S(1) S(1) S(0) P")]
BIAS = ("n", "R R S(0) R")
ROWS, WEIGHT = ("bmk", X[1]), ("k", "R R R R")


def product(inputs: list[tuple[str, str]]) -> Work:
    return Work("matmul", inputs, ATEN.mm.default, lambda x, y: (x, y))


def linear(inputs: list[tuple[str, str]]) -> Work:
    return product([*inputs, BIAS])._replace(
        op="fused_gemm_epilogue", peer=ATEN.addmm.default, arguments=lambda x, y, b: (b, x, y)
    )


def norm_grad_arguments(x: Any, weight: Any, inv_var: Any, grad: Any) -> tuple[Any, ...]:
    kept = torch.empty(*inv_var.shape, 1, device="meta")  # DTensor's statistic keeps its dim.
    meta = inv_var.tensor_meta._replace(shape=kept.shape, stride=kept.stride())
    rstd = inv_var.shallow_copy_with_tensor_meta(meta)
    return grad, x, list(weight.shape), rstd, weight, [True, True]


PROPAGATED = {
    "matmul, fitting": product(FITTING),
    "matmul, conflicting": product(CONFLICTING),
    "fused_gemm_epilogue, fitting": linear(FITTING),
    "fused_gemm_epilogue, conflicting": linear(CONFLICTING),
    "rms_norm": Work(
        "rms_norm",
        [ROWS, WEIGHT],
        ATEN._fused_rms_norm.default,
        lambda x, weight: (x, list(weight.shape), weight, 1e-6),
    ),
    "rms_norm_grad": Work(
        "rms_norm_grad",
        [ROWS, WEIGHT, ("bm", X[1]), ROWS],
        ATEN._fused_rms_norm_backward.default,
        norm_grad_arguments,
    ),
}
SEARCHED = {
    "matmul, fitting": product(FITTING),
    "matmul, conflicting": product(CONFLICTING),
}
SERIAL = itertools.count()


def new_inputs(work: Work, mesh: sw.Mesh) -> list[sw.TensorSpec]:
    sizes = {"b": 16, "m": 2048 + 16 * next(SERIAL), "k": 4096, "n": 1024}
    return [
        sw.TensorSpec.from_placements(
            [sizes[dim] for dim in dims], mesh, placements.split()[: len(mesh.shape)]
        )
        for dims, placements in work.inputs
    ]


def pruned_search(schema: Any) -> None:
    found = single_dim_strategy._dijkstra_expand_single_dim_strategy_to_mesh(
        schema.args_spec[0].mesh,
        PROPAGATOR._wrap_with_op_strategy(schema),
        PROPAGATOR.op_single_dim_strategy_funcs[schema.op],
        PROPAGATOR._propagate_tensor_meta_non_cached(schema),
    )
    assert found is not None, "DTensor's pruned search declined the call"


def new_schema(op: Any, arguments: tuple[Any, ...]) -> Any:
    info = PROPAGATOR.op_to_schema_info_for_single_dim_strategy.get(op)
    return OpSchema(op, arguments, {}, schema_info=info)


def uncached(op: Any, arguments: tuple[Any, ...]) -> float:
    schema = new_schema(op, arguments)
    return seconds(lambda: PROPAGATOR.propagate_op_sharding_non_cached(schema))


def pruned(op: Any, arguments: tuple[Any, ...]) -> float:
    schema = new_schema(op, arguments)
    return seconds(lambda: pruned_search(schema))


def cached(op: Any, arguments: tuple[Any, ...]) -> float:
    """With a new schema for each call, as its dispatch in Python makes."""

    def hits(count: int) -> None:
        for _ in range(count):
            PROPAGATOR.propagate_op_sharding(new_schema(op, arguments))

    hits(1)
    return seconds(lambda: hits(1000)) / 1000


def compare(work: Work, peer: Callable[..., float], axes: int, quick: bool) -> str:
    mesh = sw.Mesh([2] * axes)

    def ours() -> float:
        calls = [new_inputs(work, mesh) for _ in range(2 if quick else 1000)]

        def answer(op: str = work.op) -> None:
            for inputs in calls:
                _ = sw.infer_forward(op, inputs).outputs

        return seconds(answer) / len(calls)

    with device_mesh(mesh.shape) as their_mesh:
        specs = [spec_like(spec, their_mesh) for spec in new_inputs(work, mesh)]
        arguments = work.arguments(*specs)

        def theirs() -> float:
            return min(peer(work.peer, arguments) for _ in range(1 if axes > 2 else 3))

        mine, other = in_turn([ours, theirs], 1 if quick else {3: 7, 4: 3}.get(axes, 15))
    return f"{figure(other * 1e6)} / {figure(mine * 1e6)} = {figure(other / mine)}"


def main() -> None:
    quick = parser(__doc__).parse_args().quick
    axes = range(1, 2 if quick else 5)
    for title, works, peer in [
        ("DTensor's uncached propagation", PROPAGATED, uncached),
        ("DTensor's pruned search", SEARCHED, pruned),
        ("DTensor's cache hit", PROPAGATED, cached),
    ]:
        table(f"{title} over infer_forward, in µs a call, by mesh axes", "call", *map(str, axes))
        for name, work in works.items():
            row(name, *(compare(work, peer, count, quick) for count in axes))


if __name__ == "__main__":
    main()
