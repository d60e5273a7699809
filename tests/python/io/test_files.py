"""save and load."""

import copy
import itertools
import json
import math
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest

import shardwise as sw
from shardwise import _core

FIXTURES = Path(__file__).parent / "fixtures/v1"
KINDS = ["mesh", "dist_attr", "tensor_spec", "request", "plan", "reshard_plan", "report", "dump"]
FORMATS = [".json", ".pb"]
MESH = sw.Mesh({"dp": 2, "tp": 2}, process_ids=[3, 2, 1, 0])


def reloaded(value, path):
    sw.save(value, path)
    return sw.load(path)


def write(path, document):
    path.write_text(json.dumps(document))
    return path


def layouts(shape, mesh, reductions=("sum", "max", "avg")):
    """With both orders of the axes that share a dim."""
    specs = []
    for reduce in reductions:
        choices = ["R", f"P({reduce})", *(f"S({d})" for d in range(len(shape)))]
        for placements in itertools.product(choices, repeat=len(mesh.shape)):
            spec = sw.TensorSpec.from_placements(shape, mesh, placements)
            flipped = [axes[::-1] for axes in spec.dims_mapping]
            specs += [spec, sw.TensorSpec(shape, mesh, flipped, spec.dtype, spec.partial, reduce)]
    return list(dict.fromkeys(specs))


@pytest.mark.parametrize("suffix", FORMATS)
def test_version_1_files_open_with_their_content(suffix):
    mesh, attr, spec, request, plan, reshard, report, dump = (
        sw.load(FIXTURES / (kind + suffix)) for kind in KINDS
    )
    assert mesh == MESH
    assert spec == sw.TensorSpec([5, 6], MESH, [1, -1], "int64", partial=[0], reduce="max")
    assert attr == spec.dist_attr
    assert sw.infer(request).outputs["out"].dims_mapping == ((1, 0), ())
    assert plan.cost == sw.CostModel([1e-5, 1e-6], [1e10, 1e11])
    for stored, name in ((plan, "plan.json"), (reshard, "reshard_plan.json")):
        written = json.loads((FIXTURES / name).read_text())
        steps = [(step["kind"], step["comm_bytes"]) for step in written["steps"]]
        assert [(step.kind, step.comm_bytes) for step in stored.steps] == steps
        assert sw.verify(stored).ok
    assert sw.verify(sw.infer_grad(plan)).ok
    assert (report.ok, report.subject, len(report.failures)) == (False, "claim for matmul", 1)
    assert [s["id"] for s in dump["ops"][0]["strategies"]] == ["R/m", "R/k", "R/n", "R/R"]


@pytest.mark.parametrize("kind", KINDS)
def test_json_and_binary_carry_the_same_content(kind, tmp_path, schema):
    value = sw.load(FIXTURES / f"{kind}.json")
    assert sw.load(FIXTURES / f"{kind}.pb") == value
    assert pickle.loads(pickle.dumps(value)) == value
    for suffix in FORMATS:
        assert reloaded(value, tmp_path / f"again{suffix}") == value
    for path in (tmp_path / "again.json", FIXTURES / f"{kind}.json"):
        schema.validate(json.loads(path.read_text()))


def test_version_1_plans_keep_steps_that_would_now_be_others(tmp_path):
    path = FIXTURES / "changed_plans.jsonl"
    plans = sw.load(path)
    for plan, line in zip(plans, path.read_text().splitlines(), strict=True):
        written = json.loads(line)
        steps = [(step["kind"], step["tensor"], step["comm_bytes"]) for step in written["steps"]]
        assert [(step.kind, step.tensor, step.comm_bytes) for step in plan.steps] == steps
        assert reloaded(plan, tmp_path / "again.pb") == plan
        report = sw.verify(plan)
        assert report.ok, str(report)
    gradient = plans[0]
    assert sw.run(gradient, [[1, 5, 5, 2], 5, 1]).outputs[0].tolist() == [0, 0.5, 0.5, 0]
    # Its strategy's id names fewer stages than the op now has.
    assert (
        sw.infer_forward("max_grad", gradient.given, strategy=gradient.strategy).inputs
        == gradient.inputs
    )


def test_version_1_pickles_open_with_their_content():
    mesh, spec, plan, graph, report, dump, cost = pickle.loads(
        (FIXTURES / "values.pickle").read_bytes()
    )
    assert spec == sw.TensorSpec.from_placements([4], mesh, "P")
    assert plan == sw.load(FIXTURES / "changed_plans.jsonl")[0]
    assert sw.propagate(graph).outputs.names == ("y", "x.grad")
    assert (report.failed, report.failures[0].tensor) == (1, "out")
    assert dump["ops"][0]["name"] == "max"
    assert cost == sw.CostModel([0], [1e9])


@pytest.mark.parametrize(
    "kind", [*KINDS, "graph", "graph_plan", "cluster", "estimate", "cluster_plan"]
)
def test_version_2_files_open(kind, schema):
    path = FIXTURES.parent / f"v2/{kind}.json"
    assert sw.load(path) == sw.load(path.with_suffix(".pb"))
    schema.validate(json.loads(path.read_text()))


def test_the_schema_is_that_of_the_proto_and_can_refuse(schema):
    assert schema.schema == json.loads(_core.json_schema()), "run scripts/update_formats.py"
    schema.check_schema(schema.schema)
    plan = json.loads((FIXTURES / "plan.json").read_text())
    assert not schema.is_valid(plan | {"comm_bytes": "12"})
    assert not schema.is_valid(plan | {"extra": 1})


@pytest.mark.parametrize("suffix", [*FORMATS, ".jsonl"])
@pytest.mark.parametrize("count", [1, len(KINDS)])
def test_a_list_comes_back_as_a_list(tmp_path, suffix, count):
    values = [sw.load(FIXTURES / f"{kind}.pb") for kind in KINDS[:count]]
    assert reloaded(values, tmp_path / f"all{suffix}") == values


@pytest.mark.parametrize("suffix", FORMATS)
def test_awkward_values_survive(tmp_path, suffix):
    mesh = sw.Mesh({'"\\\n\x1b\x9b\u5f20\U0001f600': 2})
    spec = sw.TensorSpec([2**60 + 1], mesh, [0], "bool")
    assert reloaded(spec, tmp_path / f"a{suffix}") == spec
    document = json.loads((FIXTURES / "report.json").read_text())
    document["failures"][0] |= {"actual": "NaN", "expected": "-Infinity", "tolerance": 5e-324}
    report = sw.load(write(tmp_path / "b.json", document))
    (failure,) = reloaded(report, tmp_path / f"c{suffix}").failures
    assert math.isnan(failure.actual)
    assert (failure.expected, failure.tolerance) == (-math.inf, 5e-324)


def test_a_newer_version_is_refused_by_name(tmp_path):
    data = (FIXTURES / "mesh.pb").read_bytes()
    (tmp_path / "a.pb").write_bytes(data[:1] + b"\x07" + data[2:])
    write(tmp_path / "a.json", {"format_version": 7, "kind": "unheard_of"})
    for suffix in FORMATS:
        with pytest.raises(ValueError, match=r"a\.\w+: .*format_version 7 is newer"):
            sw.load(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("shape", [[2, 2], [2, 1, 3], [2, 2, 2]])
@pytest.mark.parametrize("timed", [False, True])
def test_every_route_is_accepted_back(shape, timed):
    mesh = sw.Mesh(shape)
    cost = {"bandwidth": [1e9, 1e10, 1e11][: len(shape)]} if timed else None
    rng = random.Random(0)
    for sizes in ([24, 24], [5, 7]):
        specs = layouts(sizes, mesh)
        for _ in range(1000):
            plan = sw.reshard(*rng.sample(specs, 2), cost=cost)
            assert copy.copy(plan) == plan


def test_every_strategy_and_its_gradient_is_accepted_back():
    x, w = sw.TensorSpec([5, 6], MESH), sw.TensorSpec([6], MESH)
    for plan in sw.strategies("rms_norm", [x, w, None, x]):
        again = copy.copy(plan)
        assert (again, again.explain()) == (plan, plan.explain())
        assert copy.copy(sw.infer_grad(again)) == sw.infer_grad(plan)


def test_a_stored_plan_keeps_steps_that_the_engine_would_not_choose(tmp_path):
    ends = [sw.TensorSpec.from_placements([4, 4], MESH, text) for text in ("S(0),R", "R,R")]
    path = tmp_path / "plan.json"
    sw.save(sw.reshard(*ends), path)
    document = json.loads(path.read_text())
    assert document["steps"][0]["kind"] == "all_gather"
    document["steps"][0]["kind"] = "exchange"
    plan = pickle.loads(pickle.dumps(sw.load(write(path, document))))
    assert [step.kind for step in plan.steps] == ["exchange"]
    assert sw.verify(plan).ok


def edits(node):
    """Changes one value of the document in place, yields, and puts it back."""
    for key, old in list(node.items() if isinstance(node, dict) else enumerate(node)):
        if isinstance(old, dict | list):
            yield from edits(old)
        others = {
            int: lambda n: [n + 1, n - 1, 10**6],
            float: lambda x: [2 * x + 1],
            bool: lambda flag: [not flag],
            str: lambda _: ["slice", "all_gather", "all_reduce", "permute", "kernel", "graph"],
            list: lambda items: [items[1:], items[::-1], items + items[:1], [1]],
        }.get(type(old), lambda _: [None])(old)
        for node[key] in [other for other in others if other != old]:
            yield key
        node[key] = old


@pytest.mark.parametrize("name", ["plan.json", "reshard_plan.json"])
def test_an_edited_plan_is_refused_or_is_still_right(tmp_path, name):
    document = json.loads((FIXTURES / name).read_text())
    accepted, refused = set(), 0
    for key in edits(document):
        try:
            plan = sw.load(write(tmp_path / name, document))
        except (ValueError, TypeError):
            refused += 1
            continue
        accepted.add(key)
        assert sw.verify(plan).ok, key
    assert refused > 500 and len(accepted) >= 5
    assert not accepted & {"comm_bytes", "writes", "reads", "site", "stage", "kind", "op"}


def test_a_damaged_binary_file_is_refused_or_is_still_right(tmp_path):
    data = (FIXTURES / "plan.pb").read_bytes()
    path = tmp_path / "plan.pb"
    for size in range(0, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"plan\.pb"):
            sw.load(path)
    rng, accepted = random.Random(0), 0
    for at in rng.sample(range(4, len(data)), 500):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(7)]) + data[at + 1 :])
        try:
            plan = sw.load(path)
        except (ValueError, TypeError):
            continue
        assert sw.verify(plan).ok
        accepted += 1
    assert accepted >= 50


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    path = tmp_path / "mesh.json"
    sw.save(MESH, path)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match=r"mesh\.json"):
        sw.save(sw.Mesh([3]), path)
    with pytest.raises(TypeError, match="must be a Mesh"):
        sw.save(object(), path)
    assert sw.load(path) == MESH
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("imports", ["paddle, torch, shardwise", "shardwise, torch, paddle"])
def test_it_shares_a_process_with_the_frameworks_protobufs(imports, tmp_path):
    script = f"""import {imports}
plan = shardwise.load({str(FIXTURES / "plan.pb")!r})
shardwise.save(plan, "plan.json")
assert shardwise.load("plan.json") == plan
assert paddle.base.core.ProgramDesc().serialize_to_string()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        # The tag of the mesh's names, as field 15: the mesh would read as one without names.
        ((b"\x12\x08\x0a\x02dp", b"\x7a\x08\x0a\x02dp"), "Mesh has no field number 15"),
        ((b"trans_y", b"trans_x"), "has the key 'trans_x' twice"),
    ],
)
def test_a_binary_file_is_read_as_strictly_as_json(fault, message, tmp_path):
    x = sw.TensorSpec([4, 4], sw.Mesh({"dp": 2, "tp": 2}))
    path = tmp_path / "dump.pb"
    sw.save(sw.dump("matmul", [x, x]), path)
    assert fault[0] in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(*fault))
    with pytest.raises(ValueError, match=message):
        sw.load(path)
