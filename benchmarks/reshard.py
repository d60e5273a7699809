"""Times reshard planning from Python beside DTensor's two planners, with no cache on either side.

The pairs are every source of R, P, S(0) and S(1) along each axis, with every other target without
P. Ours includes reading plan.steps.
"""

import itertools
import math
from typing import Any

from dtensor import device_mesh, spec_like
from measure import figure, in_turn, parser, row, seconds, table
from torch.distributed.tensor._redistribute import _gen_transform_infos_non_cached as plan_steps

import shardwise as sw

SHAPE = [4096, 4096]


def compare(shape: list[int], quick: bool) -> None:
    mesh = sw.Mesh(shape)

    def specs(*placements: str) -> list[sw.TensorSpec]:
        layouts = itertools.product(placements, repeat=len(shape))
        return [sw.TensorSpec.from_placements(SHAPE, mesh, layout) for layout in layouts]

    ends = specs("R", "S(0)", "S(1)", "P"), specs("R", "S(0)", "S(1)")
    pairs = [pair for pair in itertools.product(*ends) if pair[0] != pair[1]]
    pairs = pairs[:: math.ceil(len(pairs) / (3 if quick else 150))]

    def ours() -> None:
        for source, target in pairs:
            _ = sw.reshard(source, target).steps

    def dtensor(theirs: list[list[Any]], by_graph: bool) -> float:
        return seconds(lambda: [plan_steps(*pair, by_graph) for pair in theirs])

    with device_mesh(shape) as their_mesh:
        theirs = [[spec_like(spec, their_mesh) for spec in pair] for pair in pairs]
        sides = [
            lambda: min(seconds(ours) for _ in range(3)),
            lambda: min(dtensor(theirs, False) for _ in range(3)),
            lambda: dtensor(theirs, True),
        ]
        mine, greedy, graph = in_turn(sides, 1 if quick else 5)
    times = (figure(time / len(pairs) * 1e6) for time in (mine, greedy, graph))
    name = "x".join(map(str, shape))
    row(name, len(pairs), *times, figure(greedy / mine), figure(graph / mine))


def main() -> None:
    quick = parser(__doc__).parse_args().quick
    columns = ["Shardwise", "greedy", "graph search", "greedy over ours", "graph search over ours"]
    table("Reshard planning, in µs a plan", "mesh", "pairs", *columns)
    for shape in [[2, 4]] if quick else [[2, 4], [8, 8], [2, 2, 2]]:
        compare(shape, quick)


if __name__ == "__main__":
    main()
