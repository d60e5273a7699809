"""Paddle's models against their own results in eager mode."""

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
import pytest
from paddle import nn

import shardwise as sw
from layouts import assert_verifies
from models import MESHES, SCHEMES, assert_match, ops_of, run, sharded, tokens
from paddle_models import HEADS, KV_HEADS, SPLITS, Decoder

pytestmark = pytest.mark.filterwarnings("error:Shardwise has no rule")


def arrays_of(model, inputs):
    named = [*model.named_parameters(), *model.named_buffers(), *inputs.items()]
    return {name: x.numpy() for name, x in named}


def step(model, inputs):
    model.clear_gradients()
    loss = model(**inputs)["loss"]
    loss.backward()
    grads = {f"{n}.grad": x.grad.numpy() for n, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss.numpy(), **grads}


def built(kind, p=0.0):
    paddle.seed(0)
    arrays = tokens(np.random.default_rng(0))
    inputs = dict(zip(("ids", "mask", "labels"), map(paddle.to_tensor, arrays), strict=True))
    model = kind(p)
    graph, weights = sw.import_model(model, inputs), dict(model.named_parameters())
    plans = [
        sw.propagate(sharded(graph, mesh, scheme, inputs, weights, SPLITS[kind]))
        for mesh in MESHES
        for scheme in SCHEMES
    ]
    return model, inputs, graph, plans


@pytest.mark.parametrize("kind", SPLITS)
def test_the_loss_and_every_gradient_match_in_every_layout(kind):
    model, inputs, graph, plans = built(kind)
    expected = step(model, inputs)
    for plan in plans:
        assert_match(run(plan, arrays_of(model, inputs)), expected, 1e-4)
    assert_verifies(plans[4])
    nodes = {node["name"]: node for node in ops_of(graph)}
    if kind is Decoder:
        assert nodes["layers.1.first_norm"]["op"] == "rms_norm"
        found = nodes["layers.1:attention"]
        assert found["attrs"]["causal"]
        assert [graph[name].shape[2] for name in found["inputs"]] == [HEADS, KV_HEADS, KV_HEADS, 1]
    else:
        assert "layer.self_attn:attention" in nodes


@pytest.mark.parametrize("kind", SPLITS)
def test_with_dropout_every_layout_gives_one_result(kind):
    model, inputs, _, plans = built(kind, 0.3)
    first, *others = (run(plan, arrays_of(model, inputs)) for plan in plans)
    assert first["loss"] != step(*built(kind)[:2])["loss"]
    for other in others:
        assert_match(other, first, 1e-4)


class Probe(nn.Layer):
    """A loss of function(x, w, i), with x [4, 6] a weight too, w [6, 6], and ids i [4]."""

    def __init__(self, function):
        super().__init__()
        paddle.seed(0)
        self.function, normal = function, nn.initializer.Normal()
        self.x, self.w = (
            self.create_parameter([n, 6], None, "float64", False, normal) for n in (4, 6)
        )

    def forward(self, i):
        loss = self.x.sum()
        for y in self.function(self.x * 1.5, self.w * 0.5, i):
            flat = y.astype("float64").flatten()
            loss = loss + (flat * paddle.arange(flat.shape[0], dtype="float64").cos()).sum()
        return {"loss": loss}


def written(x, w, i):
    y = x + 1
    y[1:3, ::2] = w[:2, :3]
    y[0] = 2.0
    with paddle.no_grad():
        z = x @ w
    return y, z * x, x.detach() * x


FUNCTIONS = {
    "numbers": lambda x, w, i: (
        2 - x,
        x / 4,
        x**3,
        i // 2,
        i % 3,
        i * 2 + 1,
        paddle.scale(x, 2, 1, False),
    ),
    "functions": lambda x, w, i: (
        F.gelu(x, True),
        F.softplus(x, 2),
        x.clip(-1, 1),
        F.swiglu(x),
        x.maximum(w[0]),
    ),
    "reductions": lambda x, w, i: (
        x.mean(0),
        x.max(1, True),
        x.prod([1]),
        x.argmax(),
        x.argmin(0),
        i.argmin(),
        (x > 0).any(1),
        x.cumsum(1),
        F.log_softmax(x, 0),
    ),
    "sorts": lambda x, w, i: (*x.topk(2), x.sort(0, True), x.argsort()),
    "views": lambda x, w, i: (
        x.T,
        x[1],
        x[::-1, 1:],
        x.unsqueeze([0, -1]).squeeze(0),
        x.expand([2, -1, -1]),
        *x.unbind(),
        paddle.stack([x, x], 1),
    ),
    "shifts": lambda x, w, i: (
        F.pad(x, [1, 0, 2, 1], value=3),
        x.roll(2, 1),
        x.tile([2, 1]),
        paddle.triu(x, 1),
    ),
    "products": lambda x, w, i: (
        paddle.einsum("ab,cb->ac", x, w),
        F.conv2d(x.reshape([1, 2, 3, 4]), w[:4, :2].reshape([2, 2, 2, 1]), padding=[1, 0]),
    ),
    "indices": lambda x, w, i: (
        w[i],
        w[i, i],
        w.gather(i, 1),
        w.index_select(i),
        F.one_hot(i, 7),
        x.take_along_axis(i[:, None], 1),
        x.put_along_axis(i[:, None], w[:4, :1], 1),
        x.masked_fill(x > 0, 2),
    ),
    "written": written,
    "attributes of its kernels": lambda x, w, i: (
        paddle.cummin(x.detach(), -1, "int32")[1],
        F.mish(x * 9),
        F.conv2d_transpose(x.reshape([1, 2, 3, 4]), w[:2].reshape([2, 1, 2, 3]), groups=2),
        paddle.vision.ops.roi_align(
            x.reshape([1, 2, 3, 4]),
            paddle.to_tensor([[0, 0, 3, 2]], "float64"),
            paddle.to_tensor([1], "int32"),
            2,
        ),
    ),
    "others": lambda x, w, i: (
        w[i[0]],
        *paddle.unstack(x),
        F.dropout(x, 0.25, training=False, mode="downscale_in_infer"),
    ),
    "decomposed": lambda x, w, i: (F.leaky_relu(x, 0.25), x.reciprocal(), F.relu6(x * 5)),
}


def assert_imports(model):
    inputs = {"i": paddle.to_tensor([5, 2, 0, 2])}
    layouts = {"x": "S(0),S(1)", "w": "S(1),R", "i": "R,S(0)"}
    plan = sw.propagate(sw.import_model(model, inputs, mesh=MESHES[0], layouts=layouts))
    assert_match(run(plan, arrays_of(model, inputs)), step(model, inputs), 1e-7)
    return plan


@pytest.mark.parametrize("name", FUNCTIONS)
def test_ops_give_paddles_values_and_gradients(name):
    assert_imports(Probe(FUNCTIONS[name]))


def test_an_unknown_op_with_a_list_of_results_has_its_gradient():
    with pytest.warns(UserWarning, match="meshgrid"):
        assert_imports(Probe(lambda x, w, i: paddle.meshgrid(x[0], w[0])))


def test_an_unknown_op_runs_through_paddle_with_a_warning():
    model = Probe(lambda x, w, i: (paddle.i0(x), paddle.logcumsumexp(x @ w, 0)))
    with pytest.warns(UserWarning, match="i0: 1 calls, on 384 bytes"):
        assert_verifies(assert_imports(model))


def test_random_ops_and_ones_with_a_dtype_run_through_paddle():
    model = Probe(
        lambda x, w, i: (x + paddle.rand([4, 6]), paddle.randn([2]), paddle.linspace(0, 1, 5))
    )
    with pytest.warns(UserWarning, match="uniform"):
        assert_verifies(sw.propagate(sw.import_model(model, [paddle.ones([4])], mesh=MESHES[0])))


@pytest.mark.parametrize("training", [True, False])
def test_a_batch_norm_gives_its_running_statistics_too(training):
    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1D(3)

        def forward(self, x):
            return {"loss": self.norm(x).exp().sum()}

    model, inputs = Model(), {"x": paddle.linspace(-1, 2, 60).reshape([4, 3, 5]) ** 2}
    model.train() if training else model.eval()
    graph = sw.import_model(model, inputs, mesh=MESHES[0], layouts={"x": "S(0),S(2)"})
    ours = run(sw.propagate(graph), arrays_of(model, inputs))
    expected = step(model, inputs)
    running = {f"norm.{n}.new": getattr(model.norm, n).numpy() for n in ("_mean", "_variance")}
    assert_match(ours, expected | (running if training else {}))


def through_a_view(x, w, i):
    x.reshape([-1])[0] = 7.0
    return [x]


def test_shard_tensor_and_reshard_become_annotations():
    mesh = dist.ProcessMesh([0, 1], dim_names=["tp"])

    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(4, 8)
            self.up.weight = dist.shard_tensor(self.up.weight, mesh, [dist.Shard(1)])

        def forward(self, x):
            return dist.reshard(self.up(x), mesh, [dist.Shard(0)])

    model = Model()
    plan = sw.propagate(sw.import_model(model, [paddle.ones([6, 4])]))
    assert plan.mesh == sw.Mesh({"tp": 2})
    assert (plan.given["up.weight"].placements, plan.outputs[0].placements) == (
        ("S(1)",),
        ("S(0)",),
    )
    assert model.up.weight.is_dist()


def test_tensors_on_two_meshes_become_two_stages():
    first, second = (dist.ProcessMesh(ids, dim_names=["tp"]) for ids in ([0, 1], [2, 3]))

    class Model(nn.Layer):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)
            self.up.weight = dist.shard_tensor(self.up.weight, first, [dist.Shard(1)])

        def forward(self, x):
            return self.down(dist.reshard(self.up(x), second, [dist.Shard(0)]))

    plan = sw.propagate(sw.import_model(Model(), [paddle.ones([6, 4])]), backward=True)
    assert [mesh.process_ids for mesh in plan.stages] == [(0, 1), (2, 3)]
    assert plan.given["down.weight"].mesh == plan.stages[1]
    assert sw.verify(plan).ok


def test_a_program_and_a_lazy_layer_need_no_values():
    with paddle.LazyGuard():
        model = nn.Linear(4, 8)
    spec = paddle.static.InputSpec([6, 4], "float32", "input", stop_gradient=True)
    program = paddle.jit.to_static(model, [spec], full_graph=True).forward.concrete_program
    with paddle.LazyGuard():
        lazy = nn.Linear(4, 8)
    for source in ([program.main_program], [lazy, [spec]]):
        plan = sw.propagate(sw.import_model(*source, mesh=MESHES[0], layouts={"input": "S(0),R"}))
        assert (plan.parameters, plan.outputs[0].local_shape(0)) == (40, (3, 8))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x, w, i: [paddle.static.nn.cond(x.sum() > 0, lambda: x, lambda: -x)],
            "control flow",
        ),
        (lambda x, w, i: [x.masked_select(x > 0).sum()], "depends on the data"),
        (lambda x, w, i: [x.add_(w[0]), x], "add_.* does not perform inplace"),
        (through_a_view, "writes through a view"),
        (lambda x, w, i: [x @ x], "Probe does not convert to PIR"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_with_the_cause(function, message):
    with pytest.raises(ValueError, match=message):
        sw.import_model(Probe(function), [paddle.ones([4])])
