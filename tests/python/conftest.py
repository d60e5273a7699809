import gc
import json
import os
from dataclasses import dataclass
from pathlib import Path

import jsonschema
import pytest

from commands import ROOT
from shardwise._cli import main

# PoCL reads this once, when the process first asks for OpenCL.
os.environ.setdefault("POCL_DEVICES", "pthread pthread pthread pthread")
# It would spend most of the tests' time optimising. One sweep under MPI lets it.
os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
# With the frameworks loaded, collecting as often as Python does takes a tenth of the time.
gc.set_threshold(100_000)


def pytest_collection_modifyitems(items):
    """Those of graph/ register false ops for good, so they follow all that sweep every op."""
    items.sort(key=lambda item: item.path.parent.name == "graph")


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def documents(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        return Result(main([str(arg) for arg in args]), *capsys.readouterr())

    return run


@pytest.fixture
def ask(cli):
    """Runs a subcommand on a file of this content."""

    def run(content, command="infer", *args):
        Path("in.json").write_bytes(content.encode() if isinstance(content, str) else content)
        return cli(command, "in.json", *(args or ["--json"]))

    return run


@pytest.fixture(scope="session")
def schema():
    text = (ROOT / "proto/shardwise.schema.json").read_text()
    return jsonschema.Draft202012Validator(json.loads(text))


@pytest.fixture
def shell(capsys, tmp_path, monkeypatch):
    """The same for a line of words, with an environment of its own. It gives a tuple."""
    import paddle  # noqa: F401  Before any setting is exported.

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return lambda line: (main(line.split()), *capsys.readouterr())
