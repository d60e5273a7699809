"""Trains by plans on 4 ranks, beside the same model in one process. It needs a launcher."""

import functools
import pickle
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import paddle_loops
import pytest
from paddle_loops import arrays

import shardwise as sw
from effort import THOROUGH
from models import tokens
from paddle_models import SPLITS, Decoder, Encoder
from shardwise._parallelize.paddle_framework import the_framework
from training import SCHEMES, STEPS, assert_near, plan_by, run_cases, run_stored_graphs

NAMES = ("ids", "mask", "labels")


def batch(seed):
    return dict(zip(NAMES, map(paddle.to_tensor, tokens(np.random.default_rng(seed))), strict=True))


def built(seed=0, kind=Decoder, p=0.0):
    paddle.seed(seed)
    with paddle.utils.unique_name.guard():
        return kind(p)


@functools.cache
def plan_of(scheme, kind=Decoder, p=0.0):
    model = built(0, kind, p)
    sequence = ["layers.?" if kind is Decoder else "layer.norm?"]
    return plan_by(
        scheme,
        sw.import_model(model, batch(0)),
        NAMES,
        dict(model.named_parameters()),
        SPLITS[kind],
        sequence,
    )


def parallel(scheme, **options):
    """Each rank's own weights differ."""
    return sw.parallelize(built(dist.get_rank()), plan_of(scheme), **options)


def train(model, steps):
    """With clipping, and now and then two batches a step."""
    clip = paddle.nn.ClipGradByGlobalNorm(0.5)
    optimizer = paddle.optimizer.AdamW(
        3e-3, epsilon=1e-4, parameters=model.parameters(), grad_clip=clip
    )
    losses = {}
    for step in range(steps):
        for seed in range(step, step + 1 + (step % 5 == 0)):
            loss = model(**batch(seed))["loss"]
            (loss / 2).backward()
        losses[f"loss {step}"] = loss.detach()
        optimizer.step()
        optimizer.clear_grad()
    return arrays(losses | model.state_dict())


@functools.cache
def alone():
    return train(built(), STEPS)


def trains_as_one_process_does(scheme):
    model = parallel(scheme)
    assert all(x.is_dist() for x in model.parameters())
    assert_near(train(model, STEPS), alone())


def a_checkpoint_loads_in_place_and_into_a_lazy_model_under_another_plan():
    model = parallel("tensor and sequence")
    train(model, 1)
    saved, loss = arrays(model.state_dict()), float(model(**batch(0)).loss)
    dist.save_state_dict(model.state_dict(), "saved")
    dist.barrier()
    other = parallel("tensor and sequence")
    # In place, as dist.load_state_dict would. With several ranks that needs CUDA.
    state = {name: x for name, x in other.state_dict().items() if x.is_dist()}
    the_framework().load(Path("saved"), state)
    assert float(other(**batch(0)).loss) == loss
    if dist.get_rank() == 0:
        Path("saved.pickle").write_bytes(pickle.dumps(saved))
    assert other.set_state_dict(built().state_dict()) == ([], [])
    assert_near(arrays(other.state_dict()), arrays(built().state_dict()), 0)
    with paddle.LazyGuard():
        lazy = built()
    with pytest.raises(ValueError, match="has no values; give weights="):
        sw.parallelize(lazy, plan_of("data"))
    filled = sw.parallelize(lazy, plan_of("fully sharded"), weights="saved")
    assert_near(arrays(filled.state_dict()), saved, 0)
    assert float(filled(**batch(0)).loss) == pytest.approx(loss, 1e-5)


def dropout_draws_anew_and_eval_turns_it_off():
    whole, model = (
        built(0, Encoder, 0.2),
        sw.parallelize(built(0, Encoder, 0.2), plan_of("tensor and sequence", Encoder, 0.2)),
    )
    assert len({float(model(**batch(0)).loss) for _ in range(3)}) == 3
    found = []
    for one in (whole, model):
        one.eval()
        with paddle.no_grad():
            assert one(**batch(0))["loss"].stop_gradient
        loss = one(**batch(1))["loss"]
        loss.backward()
        found.append(
            arrays({"loss": loss, "bias": one.layer.norm1.bias.grad, "head": one.head.bias.grad})
        )
    assert_near(*found)


def the_collectives_are_the_plans():
    """On CPUs a reduce-scatter is an all-reduce, and an all-to-all is sends."""
    model, plan, stream = parallel("fully sharded"), plan_of("fully sharded"), dist.stream
    with (
        mock.patch.object(stream, "all_gather", wraps=stream.all_gather) as gathers,
        mock.patch.object(stream, "all_reduce", wraps=stream.all_reduce) as sums,
    ):
        model(**batch(0)).loss.backward()
    kinds = Counter(step.kind for step in plan.steps)
    assert gathers.call_count == kinds["all_gather"] > 0
    assert sums.call_count == kinds["all_reduce"] + kinds["reduce_scatter"] > 0

    def padded(step):
        """The elements that the first rank, whose shards are the largest, hands in."""
        spec = step.source if step.kind == "all_gather" else step.target
        parts = np.prod([spec.mesh.shape[axis] for axis in step.axes])
        return max(np.prod(spec.local_shape(0)), 1) * (parts if "scatter" in step.kind else 1)

    for calls, place, own in [
        (gathers, 1, ["all_gather"]),
        (sums, 0, ["all_reduce", "reduce_scatter"]),
    ]:
        sizes = sorted(call.args[place].shape[0] for call in calls.call_args_list)
        planned = sorted(padded(step) for step in plan.steps if step.kind in own)
        assert sizes == planned if dist.get_rank() == 0 else sum(sizes) <= sum(planned)


def what_does_not_fit_the_plan_is_refused():
    plans = plan_of("data"), plan_of("fully sharded")
    with pytest.raises(ValueError, match="rank 1 and rank 0 hold different plans"):
        sw.parallelize(built(), plans[dist.get_rank() % 2])
    with pytest.raises(ValueError, match="the plan is for another model"):
        sw.parallelize(built(0, Encoder), plans[0])
    with pytest.raises(ValueError, match=r"takes ids as int64\[6, 7\], .* but it is int64\[2, 7\]"):
        parallel("data")(**{name: x[:2] for name, x in batch(0).items()})


CASES = {
    f"decoder, {scheme}": functools.partial(trains_as_one_process_does, scheme)
    for scheme in (SCHEMES if THOROUGH else ["fully sharded", "tensor and sequence"])
}
CASES["random graphs"] = lambda: run_stored_graphs(the_framework())
CASES |= {
    case.__name__: case
    for case in [
        a_checkpoint_loads_in_place_and_into_a_lazy_model_under_another_plan,
        dropout_draws_anew_and_eval_turns_it_off,
        the_collectives_are_the_plans,
        what_does_not_fit_the_plan_is_refused,
        *paddle_loops.CASES,
    ]
}

if __name__ == "__main__":
    run_cases(CASES, the_framework().rank, dist.barrier)
