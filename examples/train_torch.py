"""Imports a small Llama, plans it, verifies the plan, and trains with it.

torchrun --nproc-per-node 4 examples/train_torch.py
"""

import os

import torch
import transformers

import shardwise as sw

config = transformers.LlamaConfig(
    vocab_size=100,
    hidden_size=64,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=4,
)
model = transformers.LlamaForCausalLM(config).train()


def batch(step: int) -> dict[str, torch.Tensor]:
    """Every rank makes the same one: rows that count upwards."""
    ids = (torch.arange(8)[:, None] * 11 + step + torch.arange(32)) % 100
    return {"input_ids": ids, "labels": ids}


graph = sw.import_model(model, batch(0))
# For your own machine, load the file that `shardwise calibrate` writes.
cluster = sw.Cluster("a100", cards=int(os.environ["WORLD_SIZE"]), flops=1e10)
plan = sw.autoshard(graph, cluster, stages=1)
is_first = os.environ["RANK"] == "0"
if is_first:
    print(plan)
    print(report := sw.verify(plan, shrink=True))
    assert report.ok

model = sw.parallelize(model, plan)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(10):
    loss = model(**batch(step)).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if is_first:
        print(f"step {step}: loss {loss.item():.3f}")
