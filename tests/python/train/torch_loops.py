"""Cases of torch_job.py: what a training loop may do around a small model."""

import copy
import functools
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

import shardwise as sw
from shardwise._parallelize import runner
from shardwise._parallelize.outputs import Outputs
from training import assert_near

X = torch.linspace(-2, 3, 48).reshape(8, 6).sin()
LAYOUTS = {"x": "S(0)", "up.weight": "S(0,split_factor=3)", "[pq].weight": "R", "out0": "S(0)"}


def arrays(state):
    return {
        name: (x.full_tensor() if isinstance(x, DTensor) else x).detach().numpy()
        for name, x in state.items()
    }


class Heads(nn.Module):
    """Its second head has NaN."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.up, self.p, self.q = nn.Linear(6, 12), nn.Linear(12, 3), nn.Linear(12, 3)

    def forward(self, x):
        hidden = self.up(x).tanh()
        return self.p(hidden), None, [self.q(hidden).sqrt()]


@functools.cache
def planned():
    graph = sw.import_model(Heads(), [X], mesh=sw.Mesh([dist.get_world_size()]), layouts=LAYOUTS)
    return graph, sw.propagate(graph, backward=True, stationary={0: "activations"})


def parallel(model=None):
    """It does not import the model again, to save time."""
    graph, plan = planned()
    with mock.patch.object(runner, "graph_of", return_value=graph):
        return sw.parallelize(model or Heads(), plan)


def loss(model, x=X):
    return model(x)[0].square().sum()


def step(model, optimizer):
    loss(model).backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_same_state(model, whole):
    assert_near(arrays(model.state_dict()), arrays(whole.state_dict()))


def outputs_keep_their_form_and_an_unused_one_gives_no_gradient():
    whole, model, x = Heads(), sw.parallelize(Heads(), planned()[1]), X.clone()
    y, nothing, (z,) = model(x)
    x.zero_()
    y.square().sum().backward()
    loss(whole).backward()
    assert nothing is None and z.shape == (8, 3) and model.q.weight.grad is None
    for one in (whole, model):
        torch.optim.AdamW(one.parameters(), 0.1, eps=1).step()
    assert_same_state(model, whole)


def named_outputs_take_positions():
    outputs = Outputs({"logits": 1, "states.0": 2, "states.1": 3})
    assert (outputs[0], outputs[-1], outputs[:1], outputs.logits) == (1, (2, 3), (1,), 1)
    with pytest.raises(IndexError, match="no output 2, only logits, states"):
        outputs[2]


def hooks_from_before_are_kept_and_an_optimizer_is_refused():
    whole, model, seen = Heads(), Heads(), []
    early = torch.optim.SGD(model.parameters(), 0.1)
    for one in (whole, model):
        one.up.weight.register_hook(lambda grad: grad * 3)
        one.up.weight.register_post_accumulate_grad_hook(lambda x: seen.append(x.tag))
        one.up.weight.tag = "up"
    model = parallel(model)
    with pytest.raises(RuntimeError, match="make the optimizer after parallelize"):
        early.step()
    for one in (whole, model):
        step(one, torch.optim.SGD(one.parameters(), 0.1))
    assert seen == ["up"] * 2
    assert_same_state(model, whole)


def a_step_between_the_passes_and_a_cast_are_refused():
    model = parallel()
    for options in ({"foreach": False}, {"foreach": True}, {"fused": True}):
        pending = loss(model)
        step(model, torch.optim.AdamW(model.parameters(), **options))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pending.backward()
    with pytest.raises(ValueError, match="cast the model before it is imported"):
        parallel().bfloat16()(X)


def only_the_first_rank_needs_values_and_a_deep_copy_keeps_its_own():
    with torch.device("meta" if dist.get_rank() else "cpu"):
        inner = Heads()
    model = parallel(inner)
    copied = copy.deepcopy(inner)
    step(model, torch.optim.SGD(model.parameters(), 0.1))
    assert_same_state(copied, Heads())


def an_old_state_dict_is_neither_saved_nor_half_loaded():
    model, other = parallel(), Heads(1)
    dcp.save(other.state_dict(), checkpoint_id="heads")
    state = model.state_dict()
    for _ in range(2):
        step(model, torch.optim.SGD(model.parameters(), 0.1))
    with pytest.raises(dcp.CheckpointException, match="call state_dict again"):
        dcp.save(state, checkpoint_id="stale")
    with pytest.raises(RuntimeError, match="call state_dict again"):
        torch.save(state, io.BytesIO())
    for _ in range(2):
        dcp.load(state, checkpoint_id="heads")
        for use in (lambda: model(X), model.state_dict):
            with pytest.raises(RuntimeError, match=r"up\.\w+ is held permuted.*load that state"):
                use()
        model.load_state_dict(state)
        loss(model)
    assert_same_state(model, other)


def a_compiled_call_splits_its_outputs_and_refuses_half_a_load():
    model, other = parallel(), Heads(1)
    dcp.save(other.state_dict(), checkpoint_id="compiled")
    model.compile(backend="aot_eager", fullgraph=True)
    state = model.state_dict()
    with torch.no_grad():
        assert isinstance(model(X)[0], DTensor)
        dcp.load(state, checkpoint_id="compiled")
        with pytest.raises(RuntimeError, match="load that state dict into the model"):
            model(X)
        model.load_state_dict(state)
        assert_near(arrays({"y": model(X)[0]}), arrays({"y": other(X)[0]}))


CASES = [
    outputs_keep_their_form_and_an_unused_one_gives_no_gradient,
    named_outputs_take_positions,
    hooks_from_before_are_kept_and_an_optimizer_is_refused,
    a_step_between_the_passes_and_a_cast_are_refused,
    only_the_first_rank_needs_values_and_a_deep_copy_keeps_its_own,
    an_old_state_dict_is_neither_saved_nor_half_loaded,
    a_compiled_call_splits_its_outputs_and_refuses_half_a_load,
]
