"""Starts real processes under each launcher, with all their traffic on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path
from typing import NamedTuple

LAUNCHERS = ("mpi", "torch", "paddle")
_MARK = "SHARDWISE_TEST_JOB"


class Outcome(NamedTuple):
    status: int
    output: str  # The launcher's, and every rank's once.
    survivors: list[int]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _launcher(name, size):
    if name == "mpi":
        return (
            f"mpirun -n {size} --host 127.0.0.1:{size} --allow-run-as-root --oversubscribe "
            "--bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1 --mca btl self,tcp "
            "--mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
        ).split()
    if name == "torch":
        options = (
            f"torch.distributed.run --nproc-per-node {size} --no-python --local-addr 127.0.0.1 "
            f"--master-addr 127.0.0.1 --master-port {_free_port()}"
        )
    else:
        options = f"paddle.distributed.launch --nproc_per_node {size} --host 127.0.0.1"
    return [sys.executable, "-m", *options.split()]


def _marked(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"{_MARK}={mark}".encode() in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def _wait(process, mark, log):
    """The job's status. Open MPI 4's mpirun now and then hangs in its own teardown of a failed
    job, once all the ranks are gone and it has printed how they ended."""
    for _ in range(60):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(10)
        ended = re.search(
            r"Exit code: +(\d+)|exited on signal (\d+)", log.read_text(errors="replace")
        )
        if ended and _marked(mark) == [process.pid]:
            process.kill()
            process.wait()
            return int(ended[1] or 128 + int(ended[2]))
    raise TimeoutError(log.read_text(errors="replace"))


def launch(name, size, command, folder, **variables):
    """Runs `command` in `size` processes, in `folder`."""
    mark = uuid.uuid4().hex
    environment = os.environ | {_MARK: mark, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    log = folder / "launcher.log"
    try:
        # A file, since a process left behind would hold a pipe open.
        with log.open("w") as output:
            process = subprocess.Popen(
                # With more ranks than cores, gloo's threads would preempt those they wait for.
                ["chrt", "--batch", "0", *_launcher(name, size), *map(str, command)],
                cwd=folder,
                env=environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            status = _wait(process, mark, log)
    finally:
        survivors = _marked(mark)
        for survivor in survivors:
            with contextlib.suppress(ProcessLookupError):
                os.kill(survivor, signal.SIGKILL)
    # Paddle's launcher keeps a log for each rank, and repeats parts of them.
    logs = sorted(folder.glob("log/workerlog.*")) or [log]
    return Outcome(status, "".join(path.read_text(errors="replace") for path in logs), survivors)
