"""A training step of all of ERNIE-4.5-VL-28B-A3B as a graph, and ERNIEKit's recipe for it.

The model's class picks tokens by masks, so it does not export with images. Here it is a graph in
which each sample starts with a fixed number of images. The weights have that class's names.
"""

from dataclasses import dataclass
from typing import Any

import shardwise as sw


@dataclass(frozen=True)
class Config:
    """The defaults of ernie4_5_vl_moe in transformers."""

    vocabulary: int = 103424
    hidden: int = 2560
    layers: int = 28
    heads: int = 20
    kv_heads: int = 4
    mlp: int = 12288
    experts: int = 64
    choices: int = 6
    text_width: int = 1536
    vision_width: int = 512
    vision_hidden: int = 1280
    vision_layers: int = 32
    vision_heads: int = 16
    vision_mlp: int = 5120
    patch: int = 3 * 14 * 14


@dataclass(frozen=True)
class Job:
    batch: int = 4
    images: int = 8  # In a sample.
    image_tokens: int = 1024  # Of an image. Four patches make one.
    text_tokens: int = 24576
    dtype: str = "bfloat16"
    trains_vision: bool = False


class Ernie:
    def __init__(self, config: Config, job: Job) -> None:
        self.config, self.job, self.graph = config, job, sw.Graph()
        self.seen = job.images * job.image_tokens

    def call(self, op: str, name: str, *inputs: Any, **attrs: object) -> Any:
        made = self.graph.call(op, list(inputs), attrs, name=name)
        return made if isinstance(made, sw.GraphTensor) else made[0]

    def weight(self, name: str, *shape: int, dtype: str | None = None) -> sw.GraphTensor:
        trains = self.job.trains_vision or "vision_tower" not in name
        grad = trains and "moe_statics" not in name
        return self.graph.weight(name, shape, dtype=dtype or self.job.dtype, grad=grad)

    def linear(self, name: str, x: Any, width: int, bias: bool = False, then: str = "none") -> Any:
        weight = self.weight(f"{name}.weight", width, x.shape[-1], dtype=x.dtype)
        if not bias:
            return self.call("matmul", name, x, weight, trans_y=True)
        added = self.weight(f"{name}.bias", width)
        return self.call(
            "fused_gemm_epilogue", name, x, weight, added, trans_y=True, activation=then
        )

    def rms_norm(self, name: str, x: Any) -> Any:
        weight = self.weight(f"{name}.weight", x.shape[-1])
        return self.call("rms_norm", name, x, weight, epsilon=1e-5)

    def layer_norm(self, name: str, x: Any) -> Any:
        affine = [self.weight(f"{name}.{part}", x.shape[-1]) for part in ("weight", "bias")]
        return self.call("layer_norm", name, x, *affine, epsilon=1e-6)

    def turns(self, name: str, count: int, width: int) -> list[sw.GraphTensor]:
        """Rope's cosines and signed sines, for the places of a sample or an image."""
        shape, dtype = [count, 1, width], self.job.dtype
        return [self.graph.buffer(f"{name}.{part}", shape, dtype=dtype) for part in ("cos", "sin")]

    def rope(self, name: str, x: Any, turns: list[sw.GraphTensor], pairs: list[int]) -> Any:
        """`pairs` is the shape of a head in which an element's partner is along the dim of 2."""
        call = self.call
        paired = call("reshape", f"{name}.pairs", x, shape=[0, 0, 0, *pairs])
        swapped = call("roll", f"{name}.swap", paired, shifts=[1], axis=[3 + pairs.index(2)])
        partners = call("reshape", f"{name}.partners", swapped, shape=[0, 0, 0, -1])
        own = call("multiply", f"{name}.own", x, turns[0])
        return call("add", name, own, call("multiply", f"{name}.other", partners, turns[1]))

    def heads(self, name: str, x: Any, count: int) -> Any:
        return self.call("reshape", f"{name}.heads", x, shape=[0, 0, count, -1])

    def attend(self, name: str, qkv: list[Any], turns: Any, pairs: list[int], causal: bool) -> Any:
        q, k = (
            self.rope(f"{name}.{n}_rope", x, turns, pairs) for n, x in zip("qk", qkv, strict=False)
        )
        mixed = self.call("attention", f"{name}.mixed", q, k, qkv[2], causal=causal)
        return self.call("reshape", f"{name}.merged", mixed, shape=[0, 0, -1])

    def vision_block(self, name: str, x: Any, turns: list[sw.GraphTensor]) -> Any:
        c, call = self.config, self.call
        normed = self.layer_norm(f"{name}.norm1", x)
        fused = self.linear(f"{name}.attn.qkv", normed, 3 * c.vision_hidden, bias=True)
        parts = self.graph.call(
            "split", [fused], {"num_or_sections": 3, "axis": 2}, name=f"{name}.attn.parts"
        )
        qkv = [
            self.heads(f"{name}.attn.{n}", parts[i], c.vision_heads) for i, n in enumerate("qkv")
        ]
        mixed = self.attend(f"{name}.attn", qkv, turns, [2, -1], causal=False)
        x = call(
            "add",
            f"{name}.attended",
            x,
            self.linear(f"{name}.attn.proj", mixed, c.vision_hidden, bias=True),
        )
        wide = self.linear(
            f"{name}.mlp.fc1", self.layer_norm(f"{name}.norm2", x), c.vision_mlp, bias=True
        )
        gate = call(
            "sigmoid", f"{name}.mlp.gate", call("scale", f"{name}.mlp.scaled", wide, scale=1.702)
        )
        gated = call("multiply", f"{name}.mlp.act", wide, gate)
        return call(
            "add",
            f"{name}.sum",
            x,
            self.linear(f"{name}.mlp.fc2", gated, c.vision_hidden, bias=True),
        )

    def vision_tower(self, name: str) -> Any:
        c, job = self.config, self.job
        shape = [job.batch * job.images, 4 * job.image_tokens, c.patch]
        pixels = self.graph.input("pixel_values", shape, dtype=job.dtype)
        x = self.linear(f"{name}.patch_embed.proj", pixels, c.vision_hidden)
        turns = self.turns("patch_rope", shape[1], c.vision_hidden // c.vision_heads)
        for i in range(c.vision_layers):
            x = self.vision_block(f"{name}.blocks.{i}", x, turns)
        return self.layer_norm(f"{name}.ln", x)

    def resampler(self, name: str, patches: Any) -> Any:
        width = 4 * self.config.vision_hidden
        x = self.call(
            "reshape", f"{name}.merged", patches, shape=[self.job.batch, self.seen, width]
        )
        for part in (f"{name}.spatial_linear", f"{name}.temporal_linear"):
            if "temporal" in part:  # A still image stands for two frames.
                x = self.call("concat", f"{name}.frames", x, x, axis=2)
            x = self.linear(f"{part}.fc1", x, width, bias=True, then="gelu")
            x = self.layer_norm(f"{part}.ln", self.linear(f"{part}.fc2", x, width, bias=True))
        x = self.linear(f"{name}.mlp", x, self.config.hidden, bias=True)
        return self.rms_norm(f"{name}.after_norm", x)

    def mlp(self, name: str, x: Any, width: int) -> Any:
        halves = [self.linear(f"{name}.{part}_proj", x, width) for part in ("gate", "up")]
        gated = self.call("swiglu", f"{name}.act", *halves)
        return self.linear(f"{name}.down_proj", gated, self.config.hidden)

    def routed(self, name: str, x: Any, width: int) -> Any:
        """The bias only chooses, and the chosen weights add up to 1."""
        c, call = self.config, self.call
        rows = call("reshape", f"{name}.rows", x, shape=[-1, c.hidden])
        logits = self.linear(
            f"{name}.gate", call("cast", f"{name}.wide", rows, dtype="float32"), c.experts
        )
        scores = call("softmax", f"{name}.scores", logits)
        bias = self.weight(
            f"{name}.gate.moe_statics.e_score_correction_bias", 1, c.experts, dtype="float32"
        )
        biased = call("add", f"{name}.biased", scores, bias)
        ids = self.graph.call("topk", [biased], {"k": c.choices}, name=f"{name}.best", grad=False)[
            "indices"
        ]
        chosen = call("take_along_axis", f"{name}.chosen", scores, ids, axis=1)
        total = call("sum", f"{name}.total", chosen, axis=[1], keepdim=True)
        shares = call(
            "divide", f"{name}.shares", chosen, call("clip", f"{name}.floor", total, min=1e-12)
        )
        gate_up = self.weight(f"{name}.experts.gate_up_proj", c.experts, 2 * width, c.hidden)
        down = self.weight(f"{name}.experts.down_proj", c.experts, c.hidden, width)
        mixed = call("experts", f"{name}.experts", rows, ids, shares, gate_up, down)
        return call("reshape", name, mixed, shape=x.shape)

    def mixture(self, name: str, x: Any) -> Any:
        c, sizes = self.config, [self.seen, self.job.text_tokens]
        kinds = self.graph.call(
            "split", [x], {"num_or_sections": sizes, "axis": 1}, name=f"{name}.kinds"
        )
        vision = self.routed(f"{name}.vision_moe", kinds[0], c.vision_width)
        text = self.routed(f"{name}.text_moe", kinds[1], c.text_width)
        joined = self.call("concat", f"{name}.joined", vision, text, axis=1)
        return self.call(
            "add", name, joined, self.mlp(f"{name}.shared_experts", x, 2 * c.text_width)
        )

    def text_layer(self, name: str, x: Any, turns: list[sw.GraphTensor], is_dense: bool) -> Any:
        c, attention = self.config, f"{name}.self_attn"
        normed, qkv = self.rms_norm(f"{name}.input_layernorm", x), []
        for part, count in (("q", c.heads), ("k", c.kv_heads), ("v", c.kv_heads)):
            flat = self.linear(f"{attention}.{part}_proj", normed, count * c.hidden // c.heads)
            qkv.append(self.heads(f"{attention}.{part}", flat, count))
        mixed = self.attend(attention, qkv, turns, [-1, 2], causal=True)
        x = self.call(
            "add", f"{name}.attended", x, self.linear(f"{attention}.o_proj", mixed, c.hidden)
        )
        normed = self.rms_norm(f"{name}.post_attention_layernorm", x)
        update = (
            self.mlp(f"{name}.mlp", normed, c.mlp)
            if is_dense
            else self.mixture(f"{name}.mlp", normed)
        )
        return self.call("add", f"{name}.sum", x, update)

    def model(self) -> sw.Graph:
        """`labels` has each place's next token, or -100."""
        c, job, name = self.config, self.job, "model.language_model"
        seq = self.seen + job.text_tokens
        labels = self.graph.input("labels", [job.batch, seq], dtype="int64")
        ids = self.graph.input("text_ids", [job.batch, job.text_tokens], dtype="int64")
        images = self.resampler("model.resampler_model", self.vision_tower("model.vision_tower"))
        table = self.weight(f"{name}.embed_tokens.weight", c.vocabulary, c.hidden)
        words = self.call("embedding", f"{name}.embed_tokens", ids, table)
        x = self.call("concat", f"{name}.tokens", images, words, axis=1)
        turns = self.turns("text_rope", seq, c.hidden // c.heads)
        for i in range(c.layers):
            x = self.text_layer(f"{name}.layers.{i}", x, turns, is_dense=i == 0)
        logits = self.call(
            "matmul", "lm_head", self.rms_norm(f"{name}.norm", x), table, trans_y=True
        )
        self.graph.output(self.call("cross_entropy", "loss", logits, labels))
        return self.graph


def by_the_recipe(graph: sw.Graph, cluster: sw.Cluster) -> sw.Plan:
    """ERNIEKit's job for 8 cards: tensor and sequence parallelism over 4, with the experts over
    those too, 2 stages, 4 micro-batches, and every layer recomputed. It has no replicas for ZeRO
    to split over. Shardwise chooses the cut, and whatever else the recipe leaves open."""
    text = "model.language_model"
    layouts = {"*.*": "R", f"{text}.embed_tokens.weight": "S(0)", f"{text}.*.experts.*": "S(0)"}
    for names, dim in [("q k v gate up", 0), ("o down", 1)]:
        layouts |= {f"{text}.*.{name}_proj.weight": f"S({dim})" for name in names.split()}
    layouts |= {f"{text}.layers.*.{name}": "S(1)" for name in ("attended", "sum")}
    stage = graph.on(sw.Mesh({"tp": 4}), layouts, stationary={"tp": "weights"})
    return sw.autoshard(
        stage, cluster, recompute=f"{text}.layers.*", stages=2, chunks=1, microbatches=4
    )
