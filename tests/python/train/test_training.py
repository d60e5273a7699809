"""parallelize, in real processes. The cases are in the two jobs."""

import pickle
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

import random_graphs
import shardwise as sw
from commands import ROOT
from effort import THOROUGH
from launchers import launch
from training import assert_near

HERE = Path(__file__).parent


def run_job(framework, folder, seeds):
    with mock.patch.object(random_graphs, "MESHES", [[4], [2, 2], [2, 2], [2, 1, 2]]):
        graphs = [random_graphs.RandomGraph(seed) for seed in seeds]
    stored = [(one.seed, one.plan(), *one.by_torch()) for one in graphs]
    (folder / "graphs.pickle").write_bytes(pickle.dumps(stored))
    # Paddle's launcher puts the interpreter before a script.
    command = [sys.executable] * (framework == "torch") + [HERE / f"{framework}_job.py"]
    outcome = launch(framework, 4, command, folder, PYTHONPATH=str(HERE.parent / "helpers"))
    assert outcome.status == 0, outcome.output[-8000:]
    return re.findall(r"^passed: ", outcome.output, re.MULTILINE)


def test_pytorch(tmp_path):
    assert len(run_job("torch", tmp_path, range(30))) == (32 if THOROUGH else 24)


def test_paddle(tmp_path):
    import paddle

    from paddle_models import Decoder

    assert len(run_job("paddle", tmp_path, range(30, 50))) == (15 if THOROUGH else 13)
    state = Decoder(0.0).state_dict()
    paddle.distributed.load_state_dict(state, str(tmp_path / "saved"))
    saved = pickle.loads((tmp_path / "saved.pickle").read_bytes())
    assert_near({name: x.numpy() for name, x in state.items()}, saved, 0)


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_the_example_is_short_and_learns(framework, tmp_path):
    path = ROOT / f"examples/train_{framework}.py"
    assert len(path.read_text().splitlines()) < 60
    outcome = launch(framework, 2, [sys.executable] * (framework == "torch") + [path], tmp_path)
    assert outcome.status == 0, outcome.output[-8000:]
    losses = [float(loss) for loss in re.findall(r"step \d: loss (\S+)", outcome.output)]
    assert len(losses) == 10 and losses[-1] < losses[0] / 2


def test_without_a_launcher_or_a_plan_it_says_what_it_needs():
    import torch

    model = torch.nn.Linear(2, 2)
    graph = sw.import_model(model, [torch.ones(2, 2)], mesh=sw.Mesh([1]))
    with pytest.raises(ValueError, match="start this program with torchrun"):
        sw.parallelize(model, sw.propagate(graph))
    with pytest.raises(TypeError, match="plan must be a Plan, from autoshard or propagate"):
        sw.parallelize(model, graph)
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module or a paddle\.nn\.Layer"):
        sw.parallelize(graph, sw.propagate(graph))
