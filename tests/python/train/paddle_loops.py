"""Cases of paddle_job.py: what a training loop may do around a small model."""

import functools
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.utils import unique_name

import shardwise as sw
from shardwise._parallelize import runner
from training import assert_near

X = np.sin(np.linspace(-2, 3, 48, dtype="float32")).reshape(8, 6)


def arrays(state):
    return {
        name: (dist.unshard_dtensor(x) if x.is_dist() else x).numpy() for name, x in state.items()
    }


class Heads(nn.Layer):
    """Its second head has NaN."""

    def __init__(self, seed=0):
        super().__init__()
        paddle.seed(seed)
        with unique_name.guard():
            self.up, self.p, self.q = nn.Linear(6, 12), nn.Linear(12, 3), nn.Linear(12, 3)

    def forward(self, x):
        hidden = self.up(x).tanh()
        return self.p(hidden), None, [self.q(hidden).sqrt()]


@functools.cache
def imported():
    return sw.import_model(Heads(), [paddle.to_tensor(X)])


@functools.cache
def plan_of(up="S(1,split_factor=3)"):
    layouts = {"x": "R", "up.weight": up, "p.weight": "S(0)"}
    return sw.propagate(imported().on(sw.Mesh([dist.get_world_size()]), layouts), backward=True)


def parallel(model=None, **layout):
    """It does not import the model again, to save time."""
    with mock.patch.object(runner, "graph_of", return_value=imported()):
        return sw.parallelize(model or Heads(), plan_of(**layout))


def loss(model):
    return model(paddle.to_tensor(X))[0].square().sum()


def adamw(model, **options):
    return paddle.optimizer.AdamW(0.1, epsilon=1.0, parameters=model.parameters(), **options)


def step(model, optimizer):
    loss(model).backward()
    with unique_name.guard():  # As in a new process.
        optimizer.step()
    optimizer.clear_grad()


def assert_same_state(model, whole):
    assert_near(arrays(model.state_dict()), arrays(whole.state_dict()))


def outputs_keep_their_form_and_an_unused_one_gives_no_gradient():
    whole, model, x = Heads(), sw.parallelize(Heads(), plan_of()), paddle.to_tensor(X)
    y, nothing, (z,) = model(x)
    x.scale_(2.0)
    y.square().sum().backward()
    loss(whole).backward()
    assert nothing is None and z.shape == [8, 3] and model.q.weight.grad is None
    for one in (whole, model):
        adamw(one).step()
    assert_same_state(model, whole)


def the_clipping_function_takes_the_whole_norm():
    found = []
    for model in (Heads(), parallel()):
        made = {}
        for order in (1, 2, float("inf")):
            model.clear_gradients()
            loss(model).backward()
            made[f"norm {order}"] = nn.utils.clip_grad_norm_(model.parameters(), 0.05, order)
            made[f"grad {order}"] = model.p.weight.grad.clone()
        found.append(arrays(made))
    assert_near(*found)


def a_sublayer_loads_in_the_true_order_and_set_value_is_refused():
    model, other = parallel(), Heads(1)
    model.up.set_state_dict(other.up.state_dict())
    model.p.weight.set_value(other.p.weight.numpy())
    model.q.set_state_dict(other.q.state_dict())
    with pytest.raises(ValueError, match=r"up\.weight is held permuted.*use set_state_dict"):
        model.up.weight.set_value(other.up.weight.numpy())
    assert_same_state(model, other)


def an_optimizer_names_and_hooks_from_before_work_or_are_refused():
    models = Heads(), Heads()
    for model, wrap in zip(models, (lambda x: x, parallel), strict=True):
        decayed = {model.up.weight.name}
        optimizer = adamw(model, weight_decay=0.5, apply_decay_param_fun=decayed.__contains__)
        model.up.weight.register_hook(lambda grad: grad * 3)
        step(wrap(model), optimizer)
    assert_same_state(*models)
    model = Heads()
    step(model, optimizer := adamw(model))
    with pytest.raises(ValueError, match="has state from before parallelize permuted"):
        step(parallel(model), optimizer)


def a_new_optimizer_resumes_but_only_under_the_same_layout():
    whole, first, second = Heads(), parallel(), parallel(Heads(1))
    theirs, saved, resumed = adamw(whole), adamw(first), adamw(second)
    step(whole, theirs)
    step(first, saved)
    for model, state in [(second, theirs), (parallel(up="S(1)"), saved)]:
        with pytest.raises(ValueError, match="was saved under another layout"):
            adamw(model).set_state_dict(state.state_dict())
    second.set_state_dict(first.state_dict())
    resumed.set_state_dict(saved.state_dict())
    step(whole, theirs)
    step(second, resumed)
    assert_same_state(second, whole)
    resumed.set_state_dict(saved.state_dict())
    assert_near(arrays(resumed.state_dict()), arrays(saved.state_dict()), 0)


def an_old_state_dict_is_neither_saved_nor_half_loaded():
    model = parallel()
    state = model.state_dict()
    step(model, adamw(model))
    with pytest.raises(RuntimeError, match="call state_dict again"):
        dist.save_state_dict(state, "stale")
    copy = state["up.weight"]
    for write in (
        lambda: copy.set_value(np.ones([6, 12], "float32")),
        lambda: paddle.assign(copy._local_value() / 2, copy._local_value()),
    ):
        write()
        with pytest.raises(RuntimeError, match="load that state dict into the model"):
            loss(model)
        model.set_state_dict(state)
    assert (arrays(model.state_dict())["up.weight"] == 0.5).all()


CASES = [
    outputs_keep_their_form_and_an_unused_one_gives_no_gradient,
    the_clipping_function_takes_the_whole_norm,
    a_sublayer_loads_in_the_true_order_and_set_value_is_refused,
    an_optimizer_names_and_hooks_from_before_work_or_are_refused,
    a_new_optimizer_resumes_but_only_under_the_same_layout,
    an_old_state_dict_is_neither_saved_nor_half_loaded,
]
