"""Imports a small model of Paddle, plans it, verifies the plan, and trains with it.

python -m paddle.distributed.launch --nproc_per_node 4 examples/train_paddle.py
"""

import paddle
import paddle.distributed as dist
from paddle import nn

import shardwise as sw


class Model(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(100, 64), nn.Linear(64, 100)
        self.layer = nn.TransformerEncoderLayer(64, 4, 160, activation="gelu")

    def forward(self, ids: paddle.Tensor, labels: paddle.Tensor) -> dict[str, paddle.Tensor]:
        seen = paddle.tril(paddle.ones([32, 32], "bool"))
        logits = self.head(self.layer(self.table(ids), seen))
        return {"loss": nn.functional.cross_entropy(logits, labels)}


def batch(step: int) -> dict[str, paddle.Tensor]:
    """Every rank makes the same one: rows that count upwards."""
    ids = paddle.arange(8)[:, None] * 11 + step + paddle.arange(32)
    return {"ids": ids % 100, "labels": (ids + 1) % 100}


model = Model()
graph = sw.import_model(model, batch(0))
# For your own machine, load the file that `shardwise calibrate` writes.
cluster = sw.Cluster("p800", cards=dist.get_world_size(), flops=1e10)
plan = sw.autoshard(graph, cluster, stages=1)
is_first = dist.get_rank() == 0
if is_first:
    print(plan)
    print(report := sw.verify(plan, shrink=True))
    assert report.ok

parallel = sw.parallelize(model, plan)
clip = nn.ClipGradByGlobalNorm(1.0)
optimizer = paddle.optimizer.AdamW(1e-2, parameters=parallel.parameters(), grad_clip=clip)
for step in range(10):
    loss = parallel(**batch(step)).loss
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    if is_first:
        print(f"step {step}: loss {loss.item():.3f}")
