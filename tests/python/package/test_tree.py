"""The rules that keep the source tree in layers."""

import re

import shardwise as sw
from commands import ROOT

SOURCES = ROOT / "src/shardwise"
FOLDERS = [
    "base",
    "layout",
    "rule",
    "reshard",
    "infer",
    "solve",
    "graph",
    "planner",
    "io",
    "exec",
    "comm",
    "devices",
    "train",
    "verify",
]
# Kernels, their primitives and references belong to their ops. The rest is the engine.
NOT_ENGINE = [SOURCES / "devices", SOURCES / "verify/references", SOURCES / "rule/expr.cc"]
NOT_ENGINE += [SOURCES / "exec/calibrate.cc"]  # It runs ops as any user does.


def code_in(folder):
    """Each C++ file, with its text less the comments."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in (".h", ".cc"))
    assert paths
    return [(path, re.sub(r"//.*", "", path.read_text())) for path in paths]


def test_a_folder_includes_only_those_before_it():
    for path, code in code_in(SOURCES):
        if path.parent != SOURCES:
            allowed = FOLDERS[: FOLDERS.index(path.relative_to(SOURCES).parts[0]) + 1]
            assert set(re.findall(r'#include "shardwise/(\w+)/', code)) <= set(allowed), path


def test_running_needs_nothing_of_io():
    for folder in ("exec", "comm", "devices"):
        assert [p for p, code in code_in(SOURCES / folder) if '"shardwise/io/' in code] == []


def test_no_engine_file_names_an_op():
    declared = "".join(code for _, code in code_in(ROOT / "rules"))
    # Some ops share their names with a reduction, a step or an optimizer.
    words = {"sum", "mean", "max", "min", "prod", "any", "all", "slice", "sgd", "adamw"}
    names = {f'"{op}"' for op in sw.ops() if op not in words and f'"{op}"' in declared}
    assert '"matmul"' in names
    for path, code in code_in(SOURCES):
        if not any(path.is_relative_to(folder) for folder in NOT_ENGINE):
            assert [name for name in names if name in code] == [], path


def test_no_rule_looks_at_a_placement():
    for path, code in code_in(ROOT / "rules"):
        assert not re.search(
            r"\b(Layout|DistAttr|Mesh|mesh|layout|dist_attr)\b", re.sub(r'".*"', "", code)
        ), path
