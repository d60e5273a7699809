"""A dense decoder as a Shardwise graph, from embedding to loss, under four schemes."""

import math
from dataclasses import dataclass
from typing import Any

import shardwise as sw


@dataclass(frozen=True)
class Config:
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    epsilon: float = 1e-6
    theta: float = 10000.0
    tied: bool = False


LLAMA = Config(4096, 14336, 32, 32, 8, 128, 128256, 1e-5, 500000.0)


@dataclass(frozen=True)
class Scheme:
    """Placements on a (dp, tp) mesh. None leaves those tensors to the planner.

    An activation's gradient lies as the activation does.
    """

    tokens: str | None  # [batch, seq]
    stream: str | None  # The residual stream, [batch, seq, hidden].
    wide: str | None  # Between a column and a row weight, [batch, seq, features].
    column: str | None  # Weights, [in, out].
    row: str | None
    norm: str | None
    stationary: tuple[str, ...] = ()  # By axis: the tensors that the planner may not move.
    regather: bool = False


FREE = Scheme(None, None, None, None, None, None)
BATCH = "S(0),S(0)"
DATA, TENSOR = ("activations", "activations"), ("activations", "weights")
COLUMNS = ("S(0),S(2)", "R,S(1)", "R,S(0)", "R,R", TENSOR)
SCHEMES = {
    "data": Scheme(BATCH, BATCH, BATCH, "R,R", "R,R", "R,R", DATA),
    "tensor": Scheme("S(0),R", "S(0),R", *COLUMNS),
    "tensor+sequence": Scheme("S(0),R", "S(0),S(1)", *COLUMNS),
    "fully sharded": Scheme(BATCH, BATCH, BATCH, BATCH, BATCH, BATCH, DATA, regather=True),
}


class Decoder:
    """Adds the parts of the model to `graph`."""

    def __init__(self, config: Config, scheme: Scheme, mesh: sw.Mesh | None, dtype: str) -> None:
        self.config, self.scheme, self.dtype = config, scheme, dtype
        self.graph = sw.Graph(mesh, stationary=dict(enumerate(scheme.stationary)))

    def place(self, tensor: sw.GraphTensor, layout: str | None) -> sw.GraphTensor:
        if layout:
            self.graph.annotate(tensor, layout)
            self.graph.annotate(f"{tensor.name}.grad", layout)
        return tensor

    def norm(self, name: str, x: sw.GraphTensor) -> Any:
        shape = [self.config.hidden]
        weight = self.graph.weight(f"{name}.weight", shape, self.scheme.norm, dtype=self.dtype)
        attrs = {"epsilon": self.config.epsilon}
        return self.graph.call("rms_norm", [x, weight], attrs, name=name)["out"]

    def linear(self, name: str, x: sw.GraphTensor, width: int, layout: str | None) -> Any:
        weight = self.graph.weight(f"{name}.weight", [x.shape[-1], width], layout, dtype=self.dtype)
        return self.graph.call("matmul", [x, weight], name=name)

    def column(self, name: str, x: sw.GraphTensor, width: int, wide: str | None) -> Any:
        return self.place(self.linear(name, x, width, self.scheme.column), wide)

    def add_back(self, name: str, x: sw.GraphTensor, update: sw.GraphTensor) -> sw.GraphTensor:
        narrow = self.linear(f"{name}.down", update, self.config.hidden, self.scheme.row)
        return self.place(self.graph.call("add", [x, narrow], name=name), self.scheme.stream)

    def has_whole_heads(self, wide: str) -> bool:
        mesh = self.graph.mesh
        axes = sw.TensorSpec.from_placements([1, 1, 1], mesh, wide).dims_mapping[2]
        return self.config.kv_heads % math.prod(mesh.shape[axis] for axis in axes) == 0

    def attention(self, name: str, x: sw.GraphTensor) -> sw.GraphTensor:
        config, call = self.config, self.graph.call
        normed = self.norm(f"{name}.norm", x)
        wide = self.scheme.wide
        if wide and not self.has_whole_heads(wide):
            wide = None  # The scheme cannot be kept to here, so the planner finds a way.
        qkv = []
        for part, heads in (("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads)):
            flat = self.column(f"{name}.{part}", normed, heads * config.head_dim, wide)
            shape = {"shape": [0, 0, heads, config.head_dim]}
            split = call("reshape", [flat], shape, name=f"{name}.{part}_heads")
            if part != "v":
                split = call("rope", [split], {"theta": config.theta}, name=f"{name}.{part}_rope")
            qkv.append(split)
        mixed = call("attention", qkv, {"causal": True}, name=f"{name}.mixed")
        merged = call("reshape", [mixed], {"shape": [0, 0, -1]}, name=f"{name}.merged")
        return self.add_back(name, x, self.place(merged, wide))

    def mlp(self, name: str, x: sw.GraphTensor) -> sw.GraphTensor:
        normed = self.norm(f"{name}.norm", x)
        width, wide = self.config.mlp, self.scheme.wide
        halves = [self.column(f"{name}.{part}", normed, width, wide) for part in ("gate", "up")]
        gated = self.graph.call("swiglu", halves, name=f"{name}.gated")
        return self.add_back(name, x, self.place(gated, wide))

    def layers(self, x: sw.GraphTensor) -> sw.GraphTensor:
        for i in range(self.config.layers):
            x = self.mlp(f"layer{i}.mlp", self.attention(f"layer{i}.attention", x))
        return x

    def model(self, batch: int, seq: int) -> sw.Graph:
        config, scheme, graph = self.config, self.scheme, self.graph
        ids = graph.input("ids", [batch, seq], scheme.tokens, dtype="int64")
        labels = graph.input("labels", [batch, seq], scheme.tokens, dtype="int64")
        shape = [config.vocabulary, config.hidden]
        table = graph.weight("embedding.weight", shape, scheme.row, dtype=self.dtype)
        x = self.place(graph.call("embedding", [ids, table], name="embedding"), scheme.stream)
        x = self.norm("norm", self.layers(x))
        if config.tied:
            logits = graph.call("matmul", [x, table], {"trans_y": True}, name="logits")
            logits = self.place(logits, scheme.wide)
        else:
            logits = self.column("logits", x, config.vocabulary, scheme.wide)
        graph.output(graph.call("cross_entropy", [logits, labels], name="loss"))
        return graph
