"""Counts the cases that verification checks in a second, beside DTensor's rule validator.

Both sides get the same shapes, and every combination of R, S(d) and P for the inputs on one axis
of 2 devices. For each, the validator judges one claim on one draw of values, with a reference
worked out beforehand. verify draws its values, and works out its reference, three times in every
case, and check_claim does so about twenty times.
"""

import importlib.util
import itertools
import sys
import types
import unittest
from collections.abc import Iterable
from typing import Any

import torch
from dtensor import device_mesh
from measure import figure, in_turn, parser, row, seconds, table

import shardwise as sw

if importlib.util.find_spec("expecttest") is None:  # The validator only needs it to exist.
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)

from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.tensor._ops.strategy_validation import validate_aten_combination

MESH = sw.Mesh([2])
# The validator's own command line uses sizes of 2 to 24.
CALLS = {
    "matmul": (torch.ops.aten.mm.default, [[8, 12], [12, 16]], [0, 1]),
    "fused_gemm_epilogue": (torch.ops.aten.addmm.default, [[8, 12], [12, 16], [16]], [2, 0, 1]),
}


def layouts(shape: list[int]) -> list[sw.TensorSpec]:
    placements = ["R", "P", *(f"S({d})" for d in range(len(shape)))]
    return [sw.TensorSpec.from_placements(shape, MESH, placement) for placement in placements]


def passes(reports: Iterable[sw.Report]) -> None:
    assert all(reports)


def compare(op: str, quick: bool) -> None:
    peer, shapes, order = CALLS[op]
    given = list(itertools.product(*map(layouts, shapes)))[: 2 if quick else None]
    # Each claim is right: the op's result, for inputs that lie as it needs them.
    claims = [(plan.inputs, plan.outputs) for plan in (sw.infer_forward(op, g) for g in given)]
    arguments = tuple(torch.randn(shapes[i]) for i in order)
    truth = peer(*arguments)

    def verify() -> float:
        plans = [sw.infer_forward(op, inputs) for inputs in given]
        return seconds(lambda: passes(map(sw.verify, plans)))

    def check_claims() -> float:
        return seconds(lambda: passes(sw.check_claim(op, *claim) for claim in claims))

    def placements(specs: Any) -> tuple[Any, ...]:
        return tuple(sw.to_torch(spec, mesh)[1][0] for spec in specs if spec)

    def validate() -> None:
        for combination in combinations:
            verdict = validate_aten_combination(peer, arguments, {}, truth, combination, 2, mesh)
            assert verdict[0], verdict

    with device_mesh([2]) as mesh:
        combinations = [
            (placements(inputs[i] for i in order), placements(outputs))
            for inputs, outputs in claims
        ]
        with LocalTensorMode(frozenset(range(2))):
            sides = [
                lambda: seconds(validate),
                lambda: min(verify() for _ in range(5)),
                lambda: min(check_claims() for _ in range(5)),
            ]
            theirs, plans, claimed = in_turn(sides, 1 if quick else 5)
    rates = [figure(len(given) / time) for time in (theirs, plans, claimed)]
    ratios = [figure(theirs / plans), figure(theirs / claimed)]
    row(op, len(given), *rates, *ratios)


def main() -> None:
    quick = parser(__doc__).parse_args().quick
    columns = ["validator", "verify", "check_claim", "verify over it", "check_claim over it"]
    table("Verification, in cases a second", "op", "cases", *columns)
    for op in CALLS:
        compare(op, quick)


if __name__ == "__main__":
    main()
