"""Small models of Paddle, and how tensor parallelism splits them."""

import math

import paddle
import paddle.nn.functional as F
from paddle import nn

from models import SEQ, VOCABULARY

WIDTH, HEADS, KV_HEADS, HEAD = 24, 6, 2, 4


def mean_loss(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none", ignore_index=-100)
    return {"loss": losses.sum() / (labels != -100).astype(losses.dtype).sum(), "logits": logits}


class Encoder(nn.Layer):
    def __init__(self, p):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH, padding_idx=3)
        self.layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, p, "gelu")
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids, mask, labels):
        return mean_loss(self.head(self.layer(self.table(ids), mask[:, None, None])), labels)


class Norm(nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([WIDTH])

    def forward(self, x):
        return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class Block(nn.Layer):
    """With fused weights, grouped heads and rotary positions."""

    def __init__(self, p):
        super().__init__()
        self.p, self.first_norm, self.second_norm = p, Norm(), Norm()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD, bias_attr=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias_attr=False)
        self.gate_up, self.down = nn.Linear(WIDTH, 72, bias_attr=False), nn.Linear(36, WIDTH)

    def forward(self, x, mask, angles):
        def turned(h):
            halves = paddle.concat([-h[..., HEAD // 2 :], h[..., : HEAD // 2]], -1)
            return h * angles.cos() + halves * angles.sin()

        parts = self.qkv(self.first_norm(x)).split([WIDTH, KV_HEADS * HEAD, -1], -1)
        q, k, v = (part.reshape([0, 0, -1, HEAD]) for part in parts)
        k, v = (paddle.repeat_interleave(h, HEADS // KV_HEADS, 2) for h in (turned(k), v))
        mixed = F.scaled_dot_product_attention(turned(q), k, v, mask, self.p)
        x = x + self.out(mixed.flatten(2))
        gate, up = self.gate_up(self.second_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Layer):
    def __init__(self, p):
        super().__init__()
        self.table, self.norm = nn.Embedding(VOCABULARY, WIDTH), Norm()
        self.layers = nn.LayerList([Block(p), Block(p)])
        self.register_buffer("rates", paddle.to_tensor([1.0, 0.01] * 2))

    def forward(self, ids, mask, labels):
        x = self.table(ids)
        angles = paddle.arange(paddle.shape(ids)[1]).astype(x.dtype)[:, None, None] * self.rates
        seen = paddle.tril(paddle.ones([SEQ, SEQ], "bool")) & mask.astype("bool")[:, None, None]
        hidden = paddle.where(seen, paddle.zeros([], x.dtype), paddle.full([], -math.inf, x.dtype))
        for layer in self.layers:
            x = layer(x, hidden, angles)
        logits = paddle.matmul(self.norm(x), self.table.weight, transpose_y=True)
        return mean_loss(logits[:, :-1], labels[:, 1:])


SPLITS = {
    Encoder: {
        "*.[qkv]_proj.weight": "S(1)",
        "*.out_proj.weight": "S(0)",
        "*.linear1.weight": "S(1)",
    },
    Decoder: {
        "*.qkv.weight": "S(1,sections=[24,8,8])",
        "*.gate_up.weight": "S(1,split_factor=2)",
        "*.out.weight": "S(0)",
        "*.down.weight": "S(0)",
        "table.weight": "S(0)",
    },
}
