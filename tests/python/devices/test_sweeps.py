"""Ops on the native devices. tests/devices checks their kernels one by one."""

import os
import subprocess
import sys

import pytest

import shardwise as sw
from effort import THOROUGH
from launchers import launch
from op_table import OPS as EVERY_OP
from op_table import usual_dtype

OPS = [op + end for op in ("matmul", "fused_gemm_epilogue", "rms_norm") for end in ("", "_grad")]

# Some with each kind of loop, of primitive and of indexing.
SAMPLE = [
    "adamw",
    "argmax",
    "argsort",
    "bitwise_xor",
    "cast",
    "conv2d",
    "cumsum",
    "dropout",
    "embedding",
    "embedding_grad",
    "erf",
    "floor_divide",
    "log1p",
    "pow",
    "prod",
    "roi_align",
    "sin_grad",
    "softmax",
    "tanh",
    "where",
]

UNDER_MPI = """
import sys
import shardwise as sw
device = sw.Device("opencl", comm="mpi")
for op in sys.argv[1:]:
    report = sw.verify(op, device=device, mesh=sw.Mesh([2]), shapes="small")
    assert report.ok and report.skipped == 0 and report.communicator == "mpi", report
print("all passed")
"""

SWEEP = """
import sys
import shardwise as sw
for op, dtype in zip(sys.argv[2::2], sys.argv[3::2]):
    report = sw.verify(op, device=sys.argv[1], mesh=sw.Mesh([2]), dtype=dtype, shapes="small")
    assert report.ok and report.skipped == 0, report
"""


@pytest.fixture(scope="module", params=["opencl", "cuda"])
def device(request):
    try:
        return sw.Device(request.param)
    except ValueError as error:
        if request.param == "cuda":
            pytest.skip(str(error))
        raise


def check(report, device):
    assert report.ok, report
    assert report.skipped == 0
    assert all(card in str(report.coverage) for card in device.cards[:4])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", *["float64", "float16"] * THOROUGH])
@pytest.mark.parametrize("op", OPS)
def test_every_strategy_passes_on_four_ranks(device, op, dtype):
    check(sw.verify(op, device=device, mesh=sw.Mesh([4]), dtype=dtype, shapes="small"), device)


@pytest.mark.parametrize("part", range(4))
def test_the_other_ops_pass(device, part):
    as_gpu = {"SHARDWISE_OPENCL_AS_GPU": "1"}
    # PoCL builds two kernels a second.
    ops = (EVERY_OP if THOROUGH else SAMPLE)[part::4]
    words = [word for op in ops for word in (op, usual_dtype(op))]
    subprocess.run(
        [sys.executable, "-c", SWEEP, device.name, *words], env=os.environ | as_gpu, check=True
    )


def test_opencl_spreads_ranks_over_four_cards():
    assert len(sw.Device("opencl").cards) >= 4


def test_every_strategy_passes_on_two_axes(device):
    check(sw.verify("matmul", device=device, mesh=sw.Mesh([2, 2]), shapes="small"), device)


def test_integer_products_are_exact(device):
    report = sw.verify("matmul", device=device, mesh=sw.Mesh([4]), dtype="int32", shapes="small")
    check(report, device)
    assert report.exact_cases == report.cases


def test_the_sweep_passes_with_one_rank_a_process(tmp_path):
    command = [sys.executable, "-c", UNDER_MPI, *(OPS if THOROUGH else ["rms_norm"])]
    outcome = launch("mpi", 2, command, tmp_path, POCL_EXTRA_BUILD_FLAGS="")
    assert outcome.status == 0, outcome.output
    assert outcome.output.count("all passed") == 2
