"""Builds examples/cpp against a tree that `cmake --install` made from the existing build."""

import re
import shutil

import pytest

from commands import BUILD, ROOT, output_of


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpp")
    output_of("cmake", "--install", BUILD, "--component", "cpp", "--prefix", folder / "first")
    # An installed tree can be moved, and so holds no path of its own.
    prefix = (folder / "first").rename(folder / "installed tree")
    source = shutil.copytree(ROOT / "examples/cpp", folder / "source")
    build = folder / "build"
    output_of("cmake", "-G", "Ninja", "-S", source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", build)
    return build


def test_a_program_infers_with_the_installed_library(programs):
    assert output_of(programs / "infer_matmul").splitlines() == [
        "out: float32[64, 256] S(0),P(sum)",
        "bytes moved: 0",
    ]


def test_a_program_verifies_with_the_installed_library(programs):
    assert "all_reduce" in output_of(programs / "verify_norm")


def test_the_installed_headers_are_whole_and_leave_out_the_engine(programs):
    include = programs.parent / "installed tree/include"
    names = {str(path.relative_to(include)) for path in include.rglob("*") if path.is_file()}
    for name in names:
        assert set(re.findall(r'#include "(shardwise/.*)"', (include / name).read_text())) <= names
    private = ["infer/strategy", "infer/program", "graph/flow", "exec/executor", "io/json"]
    assert not names & {f"shardwise/{name}.h" for name in private}


def test_inference_loads_only_abseil_and_the_runtime(programs):
    names = set(re.findall(r"lib([\w+]+)\.so\S* =>", output_of("ldd", programs / "infer_matmul")))
    runtime = {"c", "m", "dl", "rt", "pthread", "gcc_s", "stdc++"}
    assert {name for name in names - runtime if not name.startswith("absl_")} == {"shardwise_infer"}


def test_programs_load_nothing_from_the_checkout(programs):
    loaded = output_of("ldd", programs / "verify_norm")
    assert "installed tree" in loaded
    assert str(BUILD) not in loaded
