"""Paddle, with its collectives and distributed tensors."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle.base import core
from paddle.base.framework import EagerParamBase

from .._comm.launcher import launch
from .._comm.paddle_engine import PaddleEngine
from .._core import Mesh, TensorSpec
from .._frameworks.layer import Tensor
from .._frameworks.paddle_layer import PaddleLayer
from .._interop import from_framework, to_paddle
from .framework import Framework, Group, Pending


def _metadata(path: Path) -> Any:
    """Of the latest checkpoint in the folder."""
    files = [file for file in path.glob("*.metadata") if file.stem.isdecimal()]
    if not files:
        raise ValueError(f"weights: {path} holds no safetensors and no distributed checkpoint")
    return paddle.load(str(max(files, key=lambda file: int(file.stem))))


class Paddle(Framework):
    """Its gloo has no reduce-scatter and no all-to-all, so on CPUs those are built from others."""

    def __init__(self) -> None:
        super().__init__()
        if (place := launch("paddle")).comm != "paddle":
            raise ValueError(
                "parallelize runs on every rank of a job; start this program with "
                "paddle.distributed.launch"
            )
        self.engine = PaddleEngine(place)
        self.engine.start()
        kind, _, card = self.engine.card.partition(":")
        self.layer = PaddleLayer(kind, [int(card or 0)], None)
        self.place, self.rank, self.size = (
            self.layer.places[self.layer.card],
            place.rank,
            place.size,
        )
        self.store = core.create_or_get_global_tcp_store()
        own = {
            "silu": F.silu,
            "gelu": F.gelu,
            "gelu_tanh": functools.partial(F.gelu, approximate=True),
        }
        self.activations = own | {
            f"{name}_grad": lambda x, grad, function=function: self.gradients(function, [x], grad)[
                0
            ]
            for name, function in own.items()
        }
        self._stores: list[Any] = []
        self.layout = functools.cache(to_paddle)

    def join(self, mesh: Mesh) -> None:
        for axes in [*([axis] for axis in range(len(mesh.shape))), range(len(mesh.shape))]:
            self.group(mesh, axes)

    def new_group(self, members: list[int]) -> Group:
        # Paddle reshards its own tensors through another group of these ranks, under this name.
        if (store := self.engine.own_store(members)) is not None:
            self._stores.append(store)
            name = "/".join(["ReshardGroup", *map(str, members)])
            core.CommContextManager.create_gloo_comm_context(
                store, name, members.index(self.rank), len(members)
            )
        return self.engine.new_group(members) if len(members) < self.size else dist.get_group()

    def _empty(self, size: int, like: Tensor) -> Tensor:
        return paddle.empty([size], like.dtype)

    def _started(self, collective: Any, made: Tensor, *arguments: Any, group: Group) -> Pending:
        """It keeps what the collective reads."""
        return (
            made,
            collective(made, *arguments, group=group, sync_op=self.layer.kind == "cpu"),
            arguments,
        )

    def all_gather(self, x: Tensor, group: Group) -> Pending:
        return self._started(
            dist.stream.all_gather, self._empty(x.shape[0] * group.nranks, x), x, group=group
        )

    def reduce_scatter(self, x: Tensor, reduce: str, group: Group) -> Pending:
        size = x.shape[0] // group.nranks
        if self.layer.kind == "cpu":
            whole = self.wait(self.all_reduce(x, reduce, group))
            return whole[group.rank * size : (group.rank + 1) * size].clone(), None, ()
        op = getattr(dist.ReduceOp, reduce.upper())
        return self._started(dist.stream.reduce_scatter, self._empty(size, x), x, op, group=group)

    def all_reduce(self, x: Tensor, reduce: str, group: Group) -> Pending:
        # Its gloo sums half types wrongly, or not at all.
        given = self.layer.widen(x) if self.layer.kind == "cpu" else x
        op = getattr(dist.ReduceOp, reduce.upper())
        made, *rest = self._started(dist.stream.all_reduce, given.clone(), op, group=group)
        return self.layer.cast(made, self.layer.dtype(x)), *rest

    def all_to_all(self, x: Tensor, sent: list[int], taken: list[int], group: Group) -> Pending:
        made = self._empty(sum(taken), x)
        if self.layer.kind != "cpu":
            return self._started(dist.stream.alltoall_single, made, x, taken, sent, group=group)
        parts = []
        for peer, end, size, count in zip(
            group.ranks, itertools.accumulate(sent), sent, taken, strict=True
        ):
            given = x[end - size : end].clone() if size else None
            part = given if peer == self.rank else self._empty(count, x) if count else None
            turns = (
                [(self.engine.send, given), (self.engine.receive, part)]
                if peer != self.rank
                else []
            )
            for call, tensor in turns if self.rank < peer else turns[::-1]:
                if tensor is not None:
                    call(tensor, peer)
            parts += [] if part is None else [part]
        return paddle.concat(parts) if parts else made, None, ()

    def wait(self, pending: Pending) -> Tensor:
        made, task, _ = pending
        if task is not None:
            task.wait()
        return made

    def broadcast(self, x: Tensor) -> Tensor:
        copy = self.whole(x.detach())
        copy = copy.astype("uint8") if copy.dtype == paddle.bool else copy.clone()
        if self.size > 1:
            dist.broadcast(copy, 0)
        return copy.astype(x.dtype)

    def first_draw(self) -> Tensor:
        return self.broadcast(paddle.randint(2**31 - 1, shape=[1])).item()

    def has_layout(self, spec: TensorSpec) -> bool:
        try:
            self.layout(spec)
        except ValueError:
            return False
        # Its optimizers take a dim that several axes cut for one that only the first does.
        return all(len(axes) < 2 for axes in spec.dims_mapping)

    def distributed(self, local: Tensor, spec: TensorSpec) -> Tensor:
        mesh, placements = self.layout(spec)
        return paddle.Tensor(
            local, dims=list(spec.shape), process_mesh=mesh, placements=placements, place=self.place
        )

    def is_distributed(self, x: Tensor) -> bool:
        return bool(x.is_dist())

    def local(self, x: Tensor) -> Tensor:
        return (x._local_value() if x.is_dist() else x).detach()

    def whole(self, x: Tensor) -> Tensor:
        if x.is_dist():
            return dist.unshard_dtensor(x)
        return (
            x if x.place._equals(paddle.framework._current_expected_place_()) else x.to(self.place)
        )

    def assign(self, target: Tensor, x: Tensor) -> None:
        if 0 not in (own := self.local(target)).shape:
            paddle.assign(self.local(x), own)

    def version(self, x: Tensor) -> int:
        return int(x.inplace_version)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, paddle.Tensor | paddle.static.InputSpec)

    def has_values(self, x: Tensor) -> bool:
        return bool(x.is_dist() or x._is_initialized())

    def wants_grad(self, x: Tensor) -> bool:
        return not x.stop_gradient

    def stand_in(self, spec: TensorSpec, role: str, wants_grad: bool) -> Any:
        if role == "input":
            return paddle.static.InputSpec(spec.shape, spec.dtype, stop_gradient=not wants_grad)
        return EagerParamBase(list(spec.shape), spec.dtype, trainable=wants_grad)

    def parameter(self, x: Tensor, old: Tensor) -> Tensor:
        old.clear_gradient(False)
        old._set_impl(x)
        old._init_func = None  # A lazy one has its values now.
        return old

    def modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        yield from (model.named_sublayers(include_self=True, remove_duplicate=False))

    def watch(self, model: Any, hook: Callable[[Any, Any, Any], None]) -> Any:
        return model.register_forward_post_hook(paddle.jit.not_to_static(hook))

    def stored_shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        return {
            key: tuple(np.max([np.add(x.global_offset, x.local_shape) for x in parts], 0).tolist())
            for key, parts in _metadata(path).state_dict_metadata.items()
        }

    def load(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """One saved rank's file at a time. Paddle's own loader needs CUDA to change a layout."""
        metadata, wanted = _metadata(path), defaultdict[str, list[Any]](list)
        for index, file in metadata.storage_metadata.items():
            if (x := tensors.get(index.tensor_key)) is None:
                continue
            parts = metadata.state_dict_metadata[index.tensor_key]
            part = next(part for part in parts if part.global_offset == index.global_offset)
            own = from_framework(x).local_slices(self.rank)
            ends = [
                (max(side.start, start), min(side.stop, start + size))
                for side, start, size in zip(own, part.global_offset, part.local_shape, strict=True)
            ]
            if all(start < end for start, end in ends):
                boxes = (
                    tuple(
                        slice(start - first, end - first)
                        for (start, end), first in zip(ends, firsts, strict=True)
                    )
                    for firsts in (part.global_offset, [side.start for side in own])
                )
                wanted[file].append((index.tensor_key, *boxes))
        for file, pieces in wanted.items():
            arrays = paddle.load(str(path / file), return_numpy=True)
            for key, there, here in pieces:
                local = self.local(tensors[key])
                local[here] = paddle.to_tensor(arrays[key][there]).astype(local.dtype)

    @contextlib.contextmanager
    def as_planned(self) -> Iterator[None]:
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            yield

    def as_usual(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = paddle.amp.auto_cast(enable=False)
        return context

    def generator(self) -> Any:
        kind = self.layer.kind.replace("gpu", "cuda")
        generator = getattr(core, f"default_{kind}_generator")(*[self.layer.card] * (kind != "cpu"))
        return generator

    def uniform(self, size: int) -> Tensor:
        return paddle.rand([size], "float32")

    def gradients(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor]:
        return self.layer.gradients(function, inputs, grad)

    def concat(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        return paddle.concat(list(parts), dim)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return paddle.zeros(list(shape), dtype)

    def select(self, x: Tensor, ids: Tensor, dim: int) -> Tensor:
        # Paddle would count a negative one from the end.
        return paddle.index_select(x, ids + (ids < 0).astype(ids.dtype) * -x.shape[dim], dim)

    def address(self, x: Tensor) -> int:
        return int(x.data_ptr() - x.offset) if 0 not in x.shape else id(x)

    def add_rows(self, total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        return paddle.index_add_(total, ids, 0, rows)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, causal: bool, scale: float, rate: float
    ) -> Tensor:
        if q.shape[2] != k.shape[2]:
            k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        if scale != q.shape[3] ** -0.5:
            q = q * (scale * q.shape[3] ** 0.5)
        if mask is None:
            return F.scaled_dot_product_attention(q, k, v, None, rate, causal)
        # A query that sees no key would get NaN, and gets zeros.
        sees = (mask != -float("inf")).any(-1, keepdim=True)
        mask = paddle.where(sees.expand(mask.shape), mask, paddle.zeros_like(mask))
        out = F.scaled_dot_product_attention(
            q, k, v, mask.expand([q.shape[0], -1, q.shape[1], k.shape[1]]), rate
        )
        return out * sees.transpose([0, 2, 1, 3]).astype(out.dtype)

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Sequence[Tensor]:
        wide = self.layer.widen(x.detach())
        out = F.layer_norm(x, weight.shape, weight, bias, epsilon)
        return out, wide.mean(1), wide.var(1, unbiased=False)

    def fuses_rms_norm(self, dtype: str) -> bool:
        return self.layer.kind != "cpu" and self.layer.norm_kernel(dtype, True) is not None


# A process makes its groups once.
the_framework = functools.cache(Paddle)
