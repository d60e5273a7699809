"""How the package's objects behave as Python values."""

import copy
import inspect
import pickle
import signal
import subprocess
import sys
import weakref

import pytest

import shardwise as sw
from layouts import specs_on


def immutable_values():
    mesh = sw.Mesh({"dp": 2, "it's": 2}, process_ids=[3, 2, 1, 0])
    x = sw.TensorSpec([4, 6], mesh, [[1, 0], None], "bfloat16")
    y = sw.TensorSpec([6, 2], mesh, None, "bfloat16", partial=[1], reduce="avg")
    out = sw.TensorSpec([4, 2], mesh, [None, 0], "bfloat16")
    cost = sw.CostModel([1e-6, 0], [1e9, 1e10])
    plan = sw.infer_forward("matmul", [x, y], outputs=out, cost=cost)
    return [
        *(mesh, sw.Mesh([2, 2]), x, y, x.dist_attr, y.dist_attr, cost),
        *(plan, plan.steps[0], plan.inputs, sw.infer_grad(plan), sw.reshard(out, out)),
        sw.infer_backward("fused_gemm_epilogue", [x, y], out, {"activation": "gelu"}),
    ]


def test_equal_values_hash_alike_and_others_differ():
    first, second = immutable_values(), immutable_values()
    assert first == second
    assert len({*first, *second}) == len(first)
    assert first[0] != "a mesh"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_values_survive_copying_and_pickling(clone):
    spec = specs_on([2])
    failed = sw.check_claim("matmul", [spec([2, 2], "P")] * 2, spec([2, 2], "P"))
    for value in [*immutable_values(), failed]:
        assert clone(value) == value
        assert repr(clone(value)) == repr(value)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol_works(protocol):
    values = immutable_values()
    assert pickle.loads(pickle.dumps(values, protocol)) == values


def test_the_repr_of_a_layout_rebuilds_it():
    for value in immutable_values()[:7]:
        assert eval(repr(value), vars(sw).copy()) == value


def test_plans_and_steps_print_readably():
    spec = specs_on({"tp": 4})
    plan = sw.infer_forward("rms_norm", spec([2048, 4096], "S(1)"))
    assert str(plan.outputs[0]) == "float32[2048, 4096] S(1)"
    assert repr(plan) == "<Plan rms_norm h>R on mesh tp=4: 12,288 bytes a device>"
    assert repr(plan.steps[1]) == "<Step all_reduce squares over tp, P(sum) -> R: 12,288 bytes>"
    assert plan.outputs["inv_var"] is not None and plan.outputs["residual_out"] is None
    with pytest.raises(KeyError, match="use one of out, inv_var"):
        plan.outputs["variance"]
    with pytest.raises(AttributeError):
        plan.outputs[0].shape = (1,)


def test_every_public_name_has_a_docstring():
    assert [name for name in sw.__all__ if not inspect.getdoc(getattr(sw, name))] == []


# The thread can send the signal only while the call has released the GIL. Unstopped, the call
# runs for hours.
INTERRUPTED = """
import signal, threading, time
import shardwise as sw

def interrupt():
    start = time.process_time()
    while time.process_time() < start + {after}:
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
mesh = sw.Mesh([2] * 8)
specs = [sw.TensorSpec(shape, mesh, partial=range(8)) for shape in [[6] * 12, [6], [6], [6] * 12]]
cost = sw.CostModel([0] * 8, [1e9 + axis for axis in range(8)])
thrice = lambda *shape: [sw.TensorSpec(shape, sw.Mesh([1]))] * 3
graph = sw.Graph()
x = graph.input("x", [64] * 4)
for i in range(400):
    x = graph.call("matmul", [x, graph.weight(f"w{{i}}", [x.shape[-1], 64 + i])])
graph.output(x)
threading.Thread(target=interrupt).start()
{call}
"""


# Left alone, each would outlast the time-out. `after` lets it get into its longest loop first.
@pytest.mark.parametrize(
    ("call", "after"),
    [
        ("sw.verify('matmul', mesh=[[2, 2, 2, 2]] * 200)", 0.1),
        ("sw.infer_forward('rms_norm', specs, cost=cost)", 0.1),
        ("sw.autoshard(graph, sw.Cluster('h100', nodes=720, memory=1e6))", 0.3),
        ("sw.verify(sw.infer_forward('attention', thrice(1, 2**18, 1, 8)))", 1),
        ("sw.verify(sw.infer_forward('einsum', thrice(4096, 4096), {'equation': 'ab,bc,cd'}))", 3),
    ],
)
def test_a_long_call_releases_the_gil_and_stops_on_ctrl_c(call, after):
    command = [sys.executable, "-c", INTERRUPTED.format(call=call, after=after)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == -signal.SIGINT, result.stderr
    assert result.stderr.splitlines()[-1] == "KeyboardInterrupt"


def test_a_plan_and_its_outputs_are_freed_and_cannot_be_changed():
    x = sw.TensorSpec([4, 4], sw.Mesh([2]), [0, None])
    counts = sys.getrefcount(sw.Plan), sys.getrefcount(sw.TensorSpec)
    for _ in range(100):
        assert sw.infer_forward("relu", [x]).outputs == [x]
    assert (sys.getrefcount(sw.Plan), sys.getrefcount(sw.TensorSpec)) == counts
    plan = sw.infer_forward("relu", [x])
    with pytest.raises(AttributeError, match="immutable"):
        plan.outputs.note = 1
    out = plan.outputs[0]
    out.__init__([8], x.mesh)
    plan.__setstate__(sw.infer_forward("exp", [x]).__getstate__())
    assert (out, plan.op) == (x, "relu")
    weak = weakref.ref(plan)
    del plan
    assert weak() is None
