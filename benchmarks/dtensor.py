"""DTensor as a peer: meshes and specs in one process, on a process group that sends nothing."""

import contextlib
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import _redistribute, debug
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwise as sw

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


@contextlib.contextmanager
def world(ranks: int) -> Iterator[None]:
    """A process group. DTensor's caches go with it, since they hold its meshes."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        debug._clear_sharding_prop_cache()
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()
        dist.destroy_process_group()


@contextlib.contextmanager
def device_mesh(shape: Sequence[int]) -> Iterator[Any]:
    with world(math.prod(shape)):
        yield init_device_mesh("cpu", tuple(shape))


def spec_like(spec: sw.TensorSpec, mesh: Any) -> Any:
    """DTensor's spec of the same tensor."""
    tensor = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
    meta = TensorMeta(tensor.shape, tensor.stride(), tensor.dtype)
    return DTensorSpec(mesh, tuple(sw.to_torch(spec, mesh)[1]), meta)
