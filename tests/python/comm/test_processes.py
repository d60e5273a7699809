"""Real processes under each launcher. job.py is what they run."""

import json
import re
import sys
from pathlib import Path

import pytest

from effort import THOROUGH
from launchers import LAUNCHERS, launch

JOB = Path(__file__).with_name("job.py")
# Under mpirun a framework's shards go through the host; under its own launcher they do not.
DEVICES = {"mpi": "torch:cpu", "torch": "torch:cpu", "paddle": "paddle:cpu"}
KINDS = ("all_gather", "all_reduce", "all_to_all", "exchange", "permute", "reduce_scatter")
LOST_RANK = 3


class Job:
    def __init__(self, folder, launcher, size, *parts, device=None, **variables):
        self.folder, self.launcher, self.size = folder, launcher, size
        command = [sys.executable, JOB, device or DEVICES[launcher], *parts]
        self.outcome = launch(launcher, size, command, folder, **variables)

    def __getitem__(self, part):
        """The part's result, which must be the same on every rank."""
        paths = sorted(self.folder.glob(f"{part}.*.json"))
        assert len(paths) == self.size, self.outcome.output
        first, *others = (json.loads(path.read_text()) for path in paths)
        assert others == [first] * len(others)
        return first

    def assert_stopped(self, reason, ranks):
        output = self.outcome.output
        stopped = re.findall(rf"shardwise: rank (\d) stops: {reason}", output)
        assert sorted(map(int, stopped)) == list(ranks), output
        assert self.outcome.status != 0
        assert self.outcome.survivors == []


@pytest.fixture(scope="module", params=LAUNCHERS)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    parts = ["reshards", "transfers", "dtypes", "sweeps", "dispatches", "pipeline", "errors", "die"]
    return Job(folder, request.param, 4, *parts)


def test_the_core_ops_pass_on_a_2x2_mesh(job):
    assert len(job["sweeps"]) == (4 if THOROUGH else 2)
    for ok, communicator, text in job["sweeps"]:
        assert ok, text
        assert communicator == job.launcher


def test_tokens_reach_their_experts_with_the_bytes_that_their_ids_imply(job):
    assert job["dispatches"] == [[True, 3], [True, 5]]


def test_a_pipeline_gives_the_unpipelined_loss_and_gradients(job):
    found = job["pipeline"]
    assert len(found["errors"]) == 10
    assert max(found["errors"].values()) < 1e-6
    assert found["bytes"][0] == found["bytes"][1] > 0
    assert ": ok" in found["report"], found["report"]


def test_uneven_and_empty_shards_and_their_bytes_match_one_process(job):
    assert job["reshards"]["faults"] == []


def test_reshards_between_meshes_match_one_process(job):
    assert job["transfers"]["faults"] == []
    assert any(method.startswith("transfer: ") for method in job["transfers"]["methods"])


def test_every_dtype_and_reduction_matches_one_process(job):
    assert job["dtypes"]["faults"] == []


def test_coverage_tells_own_collectives_from_built_ones(job):
    lacking = {"all_to_all", "exchange", "reduce_scatter"} if job.launcher == "paddle" else set()
    means = "send/receive" if lacking else "all_to_all"
    ran = {*job["reshards"]["methods"], *job["dtypes"]["methods"]}
    assert ran == {
        *(f"{kind}: own" for kind in KINDS if kind not in lacking),
        *(f"{kind}: built from {means}" for kind in {*lacking, "reduce_scatter"}),
        f"all_reduce: built from {means} and all_gather",
    }


def test_a_collective_that_gives_wrong_values_is_a_fault(job):
    wrong = [text.partition(" on rank ")[0] for text in job["dtypes"]["wrong"]]
    float16 = ["paddle's own all_reduce (sum) in float16 gives wrong values"]
    assert wrong == (float16 if job.launcher == "paddle" else [])


def test_a_collective_that_the_engine_refuses_is_noted_with_its_error(job):
    error = {"mpi": "MPI has no half types", "paddle": "does not support reduce_scatter"}
    notes = job["dtypes"]["notes"]
    assert any(error[job.launcher] in n for n in notes) if job.launcher in error else not notes


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("mesh", r"ValueError: .*mesh 2x3 has 6 devices, but the launcher started 4 processes"),
        ("device", r"RuntimeError: .*step 1 \(.*rank 3 on cpu: OSError: the card fell off"),
        ("kernel", r"RuntimeError: .*process 3: device \S+ has no kernel 'contract'"),
        ("plans", r"ValueError: .*rank 0 is at step 1 .* but rank 3 is at step 1 "),
    ],
)
def test_every_rank_gets_the_same_error(job, cause, message):
    assert re.match(message, job["errors"][cause])


def test_the_ranks_are_in_step_after_an_error(job):
    assert job["errors"]["afterwards"] == [[8, 8], [8, 8]]


def test_a_killed_rank_ends_the_job(job):
    job.assert_stopped(r"rank 3 died in step 1 \(.*contract", range(3))


# The last test has a hang under torchrun.
@pytest.mark.parametrize("launcher", ["mpi", "paddle"])
def test_a_hanging_rank_ends_the_job(tmp_path, launcher):
    job = Job(tmp_path, launcher, 2, "hang")
    job.assert_stopped(r"step \d .* did not finish in 3 s .* rank 1 hangs in step 1 \(", [0, 1])
    assert job.outcome.status == LOST_RANK


def test_a_frozen_rank_is_named_and_killed(tmp_path):
    job = Job(tmp_path, "mpi", 2, "freeze")
    job.assert_stopped(r"step 2 \(all_reduce.* rank 1 is frozen in step 1 \(", [0])


def test_a_rank_that_exits_early_ends_the_job(tmp_path):
    job = Job(tmp_path, "mpi", 3, "leave", device="host")
    job.assert_stopped("rank 2 exited .*never came to the start of a run", range(3))


def test_ranks_that_share_no_memory_meet_through_the_engine(tmp_path):
    parts = ("poor_engine", "hang")
    job = Job(tmp_path, "torch", 2, *parts, SHARDWISE_SHARED_MEMORY="0")
    assert job["poor_engine"]["faults"] == []
    assert set(job["poor_engine"]["methods"]) == {
        f"{kind}: built from host bytes"
        for kind in ("all_gather", "all_reduce", "all_to_all", "reduce_scatter")
    }
    assert re.search(r"stops: step \d \(.* did not finish in 3 s on rank \d;", job.outcome.output)
    assert job.outcome.status != 0
    assert job.outcome.survivors == []
