"""Runs DTensor on two CPU ranks. The first writes each result, beside that of the reduced input."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh

MESH = init_device_mesh("cpu", (2,))
ONE = DTensor.from_local(torch.ones(1), MESH, [Replicate()])

found = {}
for name, op, reduce in [("nansum", torch.nansum, "sum"), ("fmax", ONE.fmax, "max")]:
    # Whether gloo's max passes a NaN on depends on which rank has it.
    for owner in (0, 1):
        term = torch.tensor([torch.nan if dist.get_rank() == owner else 4.0])
        x = DTensor.from_local(term, MESH, [Partial(reduce)])
        results = op(x.redistribute(MESH, [Replicate()])), op(x)
        found.setdefault(name, []).append([each.full_tensor().item() for each in results])
if dist.get_rank() == 0:
    Path("found.json").write_text(json.dumps(found))
dist.destroy_process_group()
