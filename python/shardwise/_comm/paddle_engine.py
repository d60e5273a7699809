"""paddle.distributed as an engine: BKCL on XPU, NCCL on GPU, and gloo on the host."""

import itertools
import os
import socket
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
from numpy.typing import NDArray
from paddle.base import core

from .engine import Engine, Group, Tensor
from .launcher import Launch

_stores_made = itertools.count()


def _launchers_card() -> str:
    """Where init_parallel_env puts this rank. The launcher's --devices decides."""
    if os.environ.get("PADDLE_DISTRI_BACKEND") != "gloo":
        for kind, built in (
            ("gpu", paddle.is_compiled_with_cuda()),
            ("xpu", paddle.is_compiled_with_xpu()),
        ):
            if built:
                return f"{kind}:{dist.ParallelEnv().device_id}"
    return "cpu"


def _free_port(host: str) -> int:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return int(probe.getsockname()[1])


class PaddleEngine(Engine):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch.rank, launch.size, _launchers_card())
        self._pairs: dict[tuple[int, ...], Group] = {}

    def start(self) -> None:
        if not dist.is_initialized():
            if self.card == "cpu":
                os.environ.setdefault("PADDLE_DISTRI_BACKEND", "gloo")
            dist.init_parallel_env()
        if self.card == "cpu":
            # Paddle's gloo tags a message with the count of its group's calls so far, so a send
            # finds its receive only in a group of those two ranks.
            for pair in itertools.combinations(range(self.size), 2):
                self._pairs[pair] = self.new_group(list(pair))

    def run(self, *call: Any) -> None:
        # An op runs on the current card, wherever its input lies.
        before = paddle.get_device()
        if before == self.card:
            return super().run(*call)
        paddle.set_device(self.card)
        try:
            return super().run(*call)
        finally:
            paddle.set_device(before)

    def upload(self, array: NDArray[Any]) -> Tensor:
        # Paddle reads uint16 as bfloat16.
        return paddle.to_tensor(array.view(np.uint16) if array.dtype.name == "bfloat16" else array)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return np.asarray(tensor.numpy())

    def own_store(self, members: list[int]) -> Any:
        """Every rank calls it, and the members get one on CPUs.

        Paddle's gloo posts the addresses of every group under the same keys, so a rank may read
        those of another group, and fail or hang. A store for each group keeps them apart.
        """
        key = f"shardwise/store/{next(_stores_made)}"
        if self.card != "cpu" or self.rank not in members:
            return None
        common = core.create_or_get_global_tcp_store()
        if self.rank != members[0]:
            host, _, number = common.get(key).decode().rpartition(":")
            return core.TCPStore(host, int(number), False, 1)
        host = dist.ParallelEnv().current_endpoint.rpartition(":")[0]
        port = _free_port(host)
        store = core.TCPStore(host, port, True, 1)
        common.set(key, f"{host}:{port}")
        return store

    def new_group(self, members: list[int]) -> Group:
        if (store := self.own_store(members)) is None:
            return dist.new_group(members)
        dist.collective._set_default_store(store)
        try:
            return dist.new_group(members)
        finally:
            dist.collective._set_default_store(core.create_or_get_global_tcp_store())

    def _pair(self, peer: int) -> Group:
        return self._pairs.get(tuple(sorted((self.rank, peer))))

    def send(self, source: Tensor, peer: int) -> None:
        dist.stream.send(source, peer, group=self._pair(peer))

    def receive(self, target: Tensor, peer: int) -> None:
        dist.stream.recv(target, peer, group=self._pair(peer))

    def all_gather(self, target: Tensor, source: Tensor, group: Group) -> None:
        dist.stream.all_gather(target, source, group=group)

    def all_to_all(
        self, target: Tensor, source: Tensor, taken: list[int], given: list[int], group: Group
    ) -> None:
        dist.stream.alltoall_single(target, source, taken, given, group=group)

    def all_reduce(self, tensor: Tensor, reduce: str, group: Group) -> None:
        dist.stream.all_reduce(tensor, getattr(dist.ReduceOp, reduce.upper()), group=group)

    def reduce_scatter(self, target: Tensor, source: Tensor, reduce: str, group: Group) -> None:
        op = getattr(dist.ReduceOp, reduce.upper())
        dist.stream.reduce_scatter(target, source, op, group=group)
