"""`check_claim` passes right claims of every op, and fails them once they are broken.

A claim is a placement on one mesh axis for each input, and then for each output. Whether it is
right is for `shard_oracle` to say. SHARDWISE_MUTANTS=n takes n times the samples and the seeds.
"""

import itertools
import os
import random
from collections import Counter, defaultdict

import pytest

import shardwise as sw
from effort import THOROUGH
from op_calls import calls_of, plan_of
from op_table import ALIKE, COSTLY, OPS, WITHOUT_INPUTS
from shard_oracle import Oracle, present

EFFORT = int(os.environ.get("SHARDWISE_MUTANTS", 1))
DTYPES = ["float32", "bfloat16"]
# The ranks, the sizes of `op_calls.table`, the claims of each kind for a call, and seeds for each.
SCALES = {
    "small": (3, (5, 7, 11), 2, 1 + THOROUGH),
    "model": (2, (2, 4096, 32000), 1, 1),
}
# Some of their strategies need offsets or global sizes, and so are wrong as claims.
WITH_OFFSETS = {"mean", "embedding", "rope", "attention", "cross_entropy", "dropout", "one_hot"}
WITH_OFFSETS |= {"tile", "pad", "roll", "tril", "triu", "cumsum", "topk", "gather", "index_select"}
WITH_OFFSETS |= {"take_along_axis", "put_along_axis", "scatter", "index_put"}
WITH_OFFSETS |= {"experts", "moe_gate_dispatch", "moe_combine", "bernoulli", "fused_dropout_add"}
WITH_OFFSETS |= {"flashmask_attention", "gather_nd", "scatter_nd_add", "tril_triu", "c_embedding"}
WITH_OFFSETS |= {"group_norm", "label_smooth", "numel", "roi_align", "cummax", "cummin"}
WITH_OFFSETS |= {"c_softmax_with_multi_label_cross_entropy"}
# Zeros are right in nearly any layout.
ZEROS = {f"{op}_grad" for op in ["floor_divide", "trunc_divide", "ceil", "floor", "round", "trunc"]}
ZEROS |= {"sign_grad", "fill_grad", "empty_like"}
STRATEGY, INNER = "a strategy", "drop the inner reductions"


def partials_for(spec):
    if spec.dtype == "bool":
        return ["P(any)", "P(all)"]
    return ["P(sum)", "P(max)", "P(min)", "P(prod)"] + ["P(avg)"] * ("float" in spec.dtype)


def claim_of(plan):
    return tuple(spec.placements[0] for spec in [*plan.inputs, *plan.outputs] if spec is not None)


def is_split(claim):
    return any(placement and placement.startswith("S") for placement in claim)


def changed(claim, places, placement):
    return tuple(placement if i in places else old for i, old in enumerate(claim))


class Call:
    def __init__(self, plan, oracle):
        self.plan, self.oracle = plan, oracle
        self.specs = [*present(plan.given).values(), *present(plan.outputs).values()]
        self.inputs = range(len(self.oracle.inputs))
        self.outputs = range(len(self.inputs), len(self.specs))
        # Ids and labels are never partial.
        self.values = [i for i in self.inputs if not self.specs[i].dtype.startswith("int")]

    def operands(self, claim):
        """The claim's inputs and outputs by name, less the outputs that it has None for."""
        specs = [
            placement
            and sw.TensorSpec.from_placements(spec.shape, spec.mesh, placement, spec.dtype)
            for spec, placement in zip(self.specs, claim, strict=True)
        ]
        inputs = dict(zip(self.oracle.inputs, specs, strict=False))
        return inputs, present(dict(zip(self.oracle.outputs, specs[len(inputs) :], strict=True)))

    def strategies(self):
        """Each strategy's claim, and whether it has no inner step. They carry any reduction."""
        op, attrs, whole = self.plan.op, self.plan.attrs, ("R",) * len(self.specs)
        plans = sw.strategies(op, self.plan.given, attrs)
        for count in (1, 2):
            for places in itertools.combinations(self.values, count):
                for partial in partials_for(self.specs[places[-1]]):
                    if partial in partials_for(self.specs[places[0]]):
                        given, _ = self.operands(changed(whole, places, partial))
                        plan = sw.infer_forward(op, given, attrs)
                        plan = sw.infer_forward(op, plan.inputs, attrs, strategy=plan.strategy)
                        plans.append(plan)
        return {claim_of(p): all(step.kind == "kernel" for step in p.steps) for p in plans}

    def may_need_offsets(self, claim):
        return is_split(claim) and self.oracle.forward.op in WITH_OFFSETS

    def mutants(self, claim, plain):
        """(kind, claim) for each way to break a strategy's claim."""
        if not plain:
            yield INNER, claim
        elif self.may_need_offsets(claim):
            yield "drop the offsets", claim
        for i, placement in enumerate(claim):
            reduced_inside = placement == "R" and i in self.outputs and not plain
            if placement.startswith("P"):
                kind = "drop a reduction" if i in self.outputs else "call a partial replicated"
                yield kind, changed(claim, [i], "R")
            if "," in placement:
                yield "cut blocks plainly", changed(claim, [i], placement.partition(",")[0] + ")")
            if placement.startswith("P") or reduced_inside:
                for other in sorted({*partials_for(self.specs[i])} - {placement}):
                    averaged = reduced_inside and other == "P(avg)"
                    kind = "average the ranks" if averaged else "swap a reduction"
                    yield kind, changed(claim, [i], other)
            if placement == "R" and i in self.values and not is_split(claim):
                for partial in partials_for(self.specs[i]):
                    given = changed(claim, [i], partial)
                    yield "call a partial replicated", given
                    alike = [o for o in self.outputs if partial in partials_for(self.specs[o])]
                    yield "pass a partial through", changed(given, alike, partial)

    def cases(self, rng, count):
        """(kind, claim, whether it is right): up to `count` of each kind, split and not."""
        strategies, groups = self.strategies(), defaultdict(dict)
        for claim, plain in strategies.items():
            if plain:
                groups[STRATEGY, is_split(claim)][claim] = None
            for kind, mutant in self.mutants(claim, plain):
                if mutant == claim or not strategies.get(mutant):
                    groups[kind, is_split(claim)][mutant] = None
        for (kind, _), claims in groups.items():
            shuffled = rng.sample(list(claims), len(claims))
            yield from itertools.islice(self.judged(kind, shuffled, rng), count)

    def judged(self, kind, claims, rng):
        """Leaves out the mutants that nothing shows to be wrong."""
        for claim in claims:
            wrong = [self.outputs[i] for i in self.oracle.wrong_outputs(claim)]
            if kind == STRATEGY and not wrong:
                yield kind, claim, True
            elif kind == STRATEGY:
                assert self.may_need_offsets(claim), f"a strategy is wrong: {claim}"
            elif wrong:
                # Only one wrong output is claimed, so that no statistic gives it away.
                wrong.remove(wrong[0] if kind == INNER else rng.choice(wrong))
                yield kind, changed(claim, wrong, None), False


# At a model's size these take long, or hide no more than the ops that they resemble.
SMALL_ONLY = {
    *ALIKE,
    *COSTLY,
    *(op for op in OPS if op.startswith(("instance_", "group_", "batch_"))),
}
CASES = [
    (op, scale)
    for op in OPS
    for scale in SCALES
    if op not in WITHOUT_INPUTS and (scale == "small" or op not in SMALL_ONLY or THOROUGH)
]


@pytest.mark.parametrize(("op", "scale"), CASES)
def test_right_claims_pass_and_their_wrong_mutants_fail(op, scale):
    ranks, sizes, count, seeds = SCALES[scale]
    rng = random.Random(f"{op} {scale}")
    rows = [calls_of(op, sizes, sw.Mesh([ranks]), dtype) for dtype in DTYPES]
    assert rows[0], f"op_calls.table needs a row for {op}"
    reached, misjudged = Counter(), []
    for row in zip(*rows, strict=True):
        oracle, sample = Oracle(op, *row[0]), rng.random()
        for dtype, (inputs, attrs) in zip(DTYPES, row, strict=True):
            call = Call(plan_of(op, inputs, attrs), oracle)
            for kind, claim, right in call.cases(random.Random(sample), count * EFFORT):
                if (scale, dtype) == ("model", "float32") and not is_split(claim) and EFFORT == 1:
                    continue  # For time. Size hides more in bfloat16.
                reached[dtype, right] += 1
                for seed in rng.sample(range(1000), seeds * EFFORT):
                    report = sw.check_claim(op, *call.operands(claim), call.plan.attrs, seed=seed)
                    if not (report.ok if right else report.failed):
                        misjudged.append(
                            f"{kind}: {claim}, {dtype}, {attrs}, seed {seed}: {report}"
                        )
    assert not misjudged, "\n".join(misjudged)
    assert reached["bfloat16", True] >= count, reached
    assert reached["bfloat16", False] > 0 or op in ZEROS, reached
