"""Shardwise, Paddle and PyTorch each bring a Protocol Buffers, a BLAS and a pybind11."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from commands import output_of
from library_uses import USES, program

# Each of them comes both before and after each other one.
ORDERS = [tuple(USES), tuple(USES)[::-1]]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A process for each order. They take seconds to import, so two run at a time."""
    with ThreadPoolExecutor(2) as pool:
        yield {
            order: pool.submit(
                output_of,
                sys.executable,
                "-c",
                program(order),
                cwd=tmp_path_factory.mktemp("order"),
            )
            for order in ORDERS
        }


@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_all_three_work_in_one_process(runs, order):
    assert runs[order].result().splitlines()[-1] == "done"
