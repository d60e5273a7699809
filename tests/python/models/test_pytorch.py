"""ATen's ops one by one, and what a PyTorch model may do around them."""

import collections
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise as sw
from fake_ranks import torch_rank
from layouts import assert_verifies
from models import assert_match, ops_of, run, torch_arrays, torch_step

pytestmark = pytest.mark.filterwarnings("error:Shardwise has no rule")

MESH = sw.Mesh([2, 2])
CAUSAL = lambda n=6: torch.ones(n, n, dtype=torch.bool).tril()  # noqa: E731
AHEAD = lambda: torch.arange(6) - torch.arange(6)[:, None]  # noqa: E731


class Probe(nn.Module):
    """A loss of function(x, w, i), with x [4, 6] a weight too, w [6, 6], and ids i [4]."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function = function
        self.x, self.w = (nn.Parameter(torch.randn(n, 6, dtype=torch.float64)) for n in (4, 6))

    def forward(self, i):
        results = self.function(self.x * 1.5, self.w * 0.5, i)
        results = results if isinstance(results, tuple | list) else [results]
        weighed = [y.flatten() * torch.arange(1.0, 1 + y.numel()).double().cos() for y in results]
        return {"loss": sum(y.sum() for y in weighed) + self.x.sum()}


def written(change):
    def function(x, w, i):
        y = x + 1
        view = y.t()
        change(y, w, i)
        return y, view * 2

    return function


def frozen(x, w, i):
    with torch.no_grad():
        y = x @ w
    return y * x, x.detach() * x


def unrecorded(x, w, i):
    y, average = x + 1, torch.zeros(6).double()
    with torch.no_grad():
        y.clamp_(0, 1)
        average.add_(x.mean(0))
    return y * w[0], average * x


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x, sign):
        context.save_for_backward(x)
        context.sign = sign
        return x * x

    @staticmethod
    def backward(context, grad):
        return 2 * context.sign * grad * context.saved_tensors[0], None


class Rounded(torch.autograd.Function):
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda context, inputs, output: None)
    backward = staticmethod(lambda context, grad: grad)


def heads(x):
    return (x[:, :, None] * torch.arange(1.0, 7).double().sin()).reshape(1, 4, 6, 6)


def spelled(x, mask):
    q = heads(x)
    return F.dropout(mask(q @ q.transpose(-1, -2) / 3).softmax(-1), 0.0) @ q


def attended(x, mask, **options):
    return F.scaled_dot_product_attention(heads(x), heads(x * x), heads(x + 1), mask, **options)


FUNCTIONS = {
    "scalars": lambda x, w, i: (
        2 - x,
        2 / x,
        x - 2,
        x / 3,
        2**x,
        x**3,
        -x,
        torch.add(x, x, alpha=2),
    ),
    "promotion": lambda x, w, i: (i / 2, i[:, None] * x, (i > 1.5) + i, i // 2, i % 3, (x > 0) * x),
    "logic": lambda x, w, i: (~(x > 0), (x > 0) & (x < 1), (i | 1) ^ i, (x > 0).any(1), x.floor()),
    "functions": lambda x, w, i: (F.gelu(x, approximate="tanh"), F.softplus(x, 2), x.abs().rsqrt()),
    "clips": lambda x, w, i: (x.clamp(-1, 1), x.clamp(min=w[0]), x.clamp_max(0.5), x.max(w[1])),
    "reductions": lambda x, w, i: (
        x.sum(),
        x.mean(0),
        x.amax(1, True),
        x.prod(1),
        x.argmax(1),
        x.std(0),
        x.var(1, False),
    ),
    "extremes": lambda x, w, i: (*x.max(1), *x.min(0, True), *x.topk(2), *x.sort(0, True)),
    "least bytes": lambda x, w, i: i.to(torch.uint8).min(0),
    "scans": lambda x, w, i: (x.cumsum(1), x.diff(dim=0), x.argsort(), x.log_softmax(0)),
    "views": lambda x, w, i: (x.t(), x[1], x[:, -2], x[None, 1:, ::2], x.unflatten(1, (2, 3)).mT),
    "pieces": lambda x, w, i: (
        *x.chunk(4, 1),
        *x.unbind(),
        torch.cat([x, w]),
        torch.stack([x, x], 2),
    ),
    "repeats": lambda x, w, i: (x.repeat(2, 1, 2), x.repeat_interleave(2, 0), x[:1].expand(3, -1)),
    "shifts": lambda x, w, i: (
        F.pad(x, (1, 0, 2, 1), value=3),
        F.pad(x, (1, 2), "reflect"),
        x.roll(2, 1),
        x.triu(1),
    ),
    "products": lambda x, w, i: (
        F.linear(x, w, w[0]),
        torch.addmm(x, x, w, beta=2, alpha=3),
        torch.einsum("ab,cb", x, w),
    ),
    "norms": lambda x, w, i: (
        F.layer_norm(x, [4, 6]),
        F.rms_norm(x, [6], w[0]),
        F.layer_norm(x, [6], None, w[1]),
    ),
    "convolution": lambda x, w, i: (
        F.conv2d(x.view(1, 2, 3, 4), w[:4, :2].reshape(2, 2, 2, 1), padding=(1, 0)),
        F.conv1d(x[None], w[:4, None, :3], w[0, :4], 2, 2, groups=4),
    ),
    "loss": lambda x, w, i: (
        F.cross_entropy(x, i, w[0].abs().detach(), label_smoothing=0.1),
        F.cross_entropy(heads(x)[0], i[:, None].expand(4, 6), reduction="none"),
    ),
    "reads": lambda x, w, i: (
        w[i],
        w[:, i],
        w[i, i - 6],
        heads(x)[0][i % 4, :, i],
        w.gather(0, i[None]),
        w.index_select(1, i),
        F.embedding(i, w, 2),
        F.one_hot(i, 7),
    ),
    "writes": lambda x, w, i: (
        w.index_add(0, i, x),
        w.index_put((i,), x, True),
        x.scatter(1, i[:, None], 2.0),
        w.scatter_add(0, i[None], x[:1, :4]),
        x.masked_fill(x > 0, 2),
        torch.where(x > 0, 1.0, x),
    ),
    "constants": lambda x, w, i: (
        x * torch.tensor([1.0, 5, 2, 7, 1, 0]),
        x.new_ones(3),
        torch.full_like(x, 3),
        torch.arange(9, 0, -2) ** 2,
    ),
    "in place": written(lambda y, w, i: y.mul_(w[0]).add_(2)),
    "through a slice": written(lambda y, w, i: y[1:3, ::2].copy_(w[:2, :3])),
    "through a row": written(lambda y, w, i: y.view(2, 12).t()[3].zero_()),
    "into one of several results": written(
        lambda y, w, i: y.add_(y.topk(6)[0].div_(2) * y.detach().clone().zero_().add_(1))
    ),
    "through a mask": written(lambda y, w, i: y.__setitem__(y > 1, 0.0)),
    "through an idle dropout": written(lambda y, w, i: F.dropout(y, 0.5, False).add_(w[0])),
    "without gradients": frozen,
    "written without gradients": unrecorded,
    "functions of its own": lambda x, w, i: (
        Square.apply(x, 1),
        x * torch.no_grad()(lambda: Square.apply(x, -1))(),
        checkpoint(torch.mm, x, w, use_reentrant=True) @ w,
    ),
    "kinks": lambda x, w, i: (
        x.relu().norm(dim=0),
        (x * 0).std(1),
        F.relu6(x.relu()),
        x.clamp(min=x[0]),
        F.hardsigmoid(x - x.detach() + torch.tensor([-3.0, 3] * 3)),
    ),
    "no number": lambda x, w, i: (x * torch.tensor([1, math.nan] * 3)).detach().nansum(0),
    "decomposed": lambda x, w, i: (
        F.leaky_relu(x),
        F.mse_loss(x, w[:4]),
        F.normalize(x),
        F.glu(x),
        torch.lerp(x, w[:4], 0.3),
        F.hardtanh(x),
        x.narrow(1, 1, 2),
    ),
    "masks": lambda x, w, i: [
        attended(x, m)
        for m in (
            CAUSAL(),
            ~CAUSAL(),
            AHEAD().abs() < 2,
            CAUSAL() & (w[0] > -0.3),
            w,
            AHEAD() % 2 == 0,
        )
    ],
    "spelled out": lambda x, w, i: (
        spelled(x, lambda s: s.masked_fill(~CAUSAL(), -math.inf) + w),
        spelled(x, lambda s: s.masked_fill(w > 0, -1e9)),
    ),
}


def assert_imports(model, inputs, layouts):
    graph = sw.import_model(model, inputs, mesh=MESH, layouts=layouts)
    plan = sw.propagate(graph)
    ours = run(plan, torch_arrays(model, inputs))
    assert_match(ours, torch_step(model, inputs), 1e-7)
    return plan


@pytest.mark.parametrize("name", FUNCTIONS)
def test_ops_give_pytorchs_values_and_gradients(name):
    layouts = {"x": "S(0),S(1)", "w": "S(1),R", "i": "R,S(0)"}
    assert_imports(Probe(FUNCTIONS[name]), {"i": torch.tensor([5, 2, 0, 2])}, layouts)


@pytest.mark.parametrize(
    ("function", "attrs"),
    [
        (lambda x: attended(x, CAUSAL()), {"causal": True}),
        (lambda x: attended(x, AHEAD().abs() < 2), {"window": 2}),
        (lambda x: attended(x, AHEAD() > -3, is_causal=False), None),
        (lambda x: attended(x, torch.full((6, 6), -math.inf).double().triu(1)), {"causal": True}),
        (lambda x: spelled(x, lambda s: s + (AHEAD() > 0) * -1e9), {"causal": True}),
        (lambda x: spelled(x, lambda s: s + (AHEAD() > 0) * -1e4), None),
    ],
)
def test_a_constant_mask_becomes_attributes_only_where_they_mean_the_same(function, attrs):
    graph = sw.import_model(Probe(lambda x, w, i: function(x)), [torch.ones(4)])
    (node,) = [node for node in ops_of(graph) if node["op"] == "attention"]
    assert len(node["inputs"]) == (3 if attrs else 4)
    assert (attrs or {}).items() <= node["attrs"].items()


def test_an_unknown_op_runs_through_pytorch_with_a_warning_and_in_another_process(tmp_path):
    model = Probe(lambda x, w, i: (torch.i0(x), *torch.kthvalue(x @ w, 2, 0)))
    with pytest.warns(UserWarning, match=r"(?s)kthvalue.* bytes.*i0.*: 1 calls, on 384 bytes"):
        plan = assert_imports(model, {"i": torch.ones(4)}, {"x": "S(0),S(1)"})
    assert_verifies(plan)
    sw.save(plan, tmp_path / "plan.pb")
    check = "import sys, shardwise as sw; print(sw.load(sys.argv[1]), 'torch' in sys.modules)"
    text = subprocess.check_output([sys.executable, "-c", check, tmp_path / "plan.pb"], text=True)
    assert ("all_gather" in text, text.endswith("False\n")) == (True, True)


def test_random_ops_of_pytorch_draw_alike_on_every_rank():
    model = Probe(lambda x, w, i: (x + torch.randn_like(x), F.dropout2d(heads(x))))
    with pytest.warns(UserWarning, match="bernoulli"):
        graph = sw.import_model(model, [torch.ones(4)], mesh=MESH, layouts={"x": "S(0),S(1)"})
    assert_verifies(sw.propagate(graph))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head, self.idle = nn.Embedding(8, 4), nn.Linear(4, 8), nn.Linear(2, 2)
        self.head.weight = self.table.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, ids, matmul):
        logits = self.head(self.norm(self.frozen(self.table(ids))))
        return {"logits": logits, "loss": F.cross_entropy(logits, matmul)}


@pytest.mark.parametrize("exported", [False, True])
def test_tied_frozen_and_unused_weights_and_buffers_that_change(exported):
    torch.manual_seed(0)
    model, ids = Tied().double(), torch.tensor([1, 5, 2, 7, 0, 1])
    inputs = {"ids": ids, "matmul": ids.flip(0)}
    source = [torch.export.export(model, (), inputs)] if exported else [model, (ids, ids)]
    plan = sw.propagate(sw.import_model(*source, mesh=MESH, layouts={"ids": "S(0),S(0)"}))
    assert plan.parameters == sum(x.numel() for x in model.parameters())
    ours = run(plan, torch_arrays(model, inputs))
    expected = torch_step(model, inputs)
    assert_match(ours, expected | {f"{n}.new": x.numpy() for n, x in model.named_buffers()}, 1e-7)


def test_outputs_keep_their_keys_or_are_numbered():
    pair = collections.namedtuple("Pair", "low high")
    for wrap, names in [
        (lambda x: x + 1, ["out0"]),
        (lambda x: (x, x, x + 1), ["out0", "out1", "out2"]),
        (lambda x: pair(x - 1, x + 1), ["low", "high"]),
        (
            lambda x: {"x": x + 1, "more": [x * 2, x * 3], "none": None},
            ["x.out", "more.0", "more.1"],
        ),
    ]:
        model = type("Model", (nn.Module,), {"forward": lambda self, x, wrap=wrap: wrap(x)})()
        plan = sw.propagate(sw.import_model(model, torch.ones(2), mesh=MESH))
        assert (list(plan.given.names), list(plan.outputs.names)) == (["x"], names)


def test_dtensor_parameters_become_annotations_and_the_model_is_left_as_it_was():
    from torch.distributed.tensor import parallel

    mesh = sw.Mesh({"tp": 2})
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
    with torch_rank(0, 2):
        styles = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, sw.to_torch(mesh), styles, src_data_rank=None)
        before = list(model.parameters()), dict(model[0]._forward_hooks)
        plan = sw.propagate(sw.import_model(model, [torch.ones(3, 4)]))
    assert plan.mesh == mesh
    assert [spec.placements[0] for spec in plan.given[1:]] == ["S(0)", "S(0)", "S(1)", "R"]
    assert all(a is b for a, b in zip(before[0], model.parameters(), strict=True))
    assert before[1] == model[0]._forward_hooks != {}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w, i: x if x.sum() > 0 else w, "Probe does not export: Guard"),
        (lambda x, w, i: x[x > 0].sum(), "depends on the data"),
        (lambda x, w, i: torch.fft.fft(x).abs(), "has no torch.complex128"),
        (written(lambda y, w, i: y.diagonal().zero_()), "through a view"),
        (written(lambda y, w, i: y.tensor_split(2)[1].mul_(2)), "through a view"),
        (written(lambda y, w, i: torch.einsum("ij->ji", y).mul_(2)), "through a view"),
        (lambda x, w, i: Square.apply(x, -1), "Square has a backward of its own"),
        (lambda x, w, i, bound=Square.apply: bound(x, -1), "Square has a backward of its own"),
        (lambda x, w, i: Rounded.apply(x), "Rounded has a backward of its own"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_with_the_cause(function, message):
    with pytest.raises(ValueError, match=message):
        sw.import_model(Probe(function), [torch.ones(4)])


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ([np.ones(2)], {}, TypeError, "not ndarray"),
        ([nn.ReLU()], {}, ValueError, "give example inputs"),
        ([nn.ReLU(), torch.ones(2)], {"batch": 2}, ValueError, "batch and seq are for"),
        ([nn.ReLU(), torch.ones(2)], {"layouts": {"*": "R"}}, ValueError, "needs a mesh"),
        (
            [nn.ReLU(), torch.ones(2)],
            {"layouts": "tp_plan", "mesh": MESH},
            ValueError,
            "only a model",
        ),
        (["absent.pt2"], {}, ValueError, "no program that PyTorch can load"),
    ],
)
def test_wrong_arguments_are_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        sw.import_model(*arguments, **options)
