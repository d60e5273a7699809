"""PyTorch, with its functional collectives and DTensor."""

from __future__ import annotations

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torch.nn.functional as F
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from .._comm.launcher import launch
from .._core import Mesh, TensorSpec
from .._frameworks.layer import Tensor
from .._frameworks.torch_layer import TorchLayer
from .._interop import to_torch
from .._interop.common import id_grid
from .framework import Framework, Group, Pending

_ATEN, _COLLECTIVES = torch.ops.aten, torch.ops._c10d_functional
_BACKENDS = {"cuda": "nccl", "xpu": "xccl", "cpu": "gloo"}
REPLACED = "_shardwise_replaced"  # An attribute of a parameter that its model no longer has.
_unseen: weakref.WeakValueDictionary[int, _Unseen] = weakref.WeakValueDictionary()
_numbers = count()


class _Unseen:
    def __init__(
        self, call: Callable[..., list[Tensor]], results: Sequence[tuple[Any, int]], device: Any
    ) -> None:
        self.call, self.results, self.device, self.number = call, results, device, next(_numbers)
        _unseen[self.number] = self

    def __call__(self, draw: Tensor, *given: Tensor) -> Sequence[Tensor]:
        made: Sequence[Tensor] = (
            _run(self.number, draw, given) if is_fake(draw) else self.call(draw, *given)
        )
        return made


@torch.library.custom_op("shardwise::run", mutates_args=())
def _run(number: int, draw: torch.Tensor, given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # A gradient may come from autograd, which is off inside an op.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        return _unseen[number].call(draw, *given)


@_run.register_fake
def _(number: int, draw: Tensor, given: Sequence[Tensor]) -> list[Tensor]:
    one = _unseen[number]
    return [draw.new_empty(size, dtype=dtype, device=one.device) for dtype, size in one.results]


@torch.library.custom_op("shardwise::after", mutates_args=())
def _after(x: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
    return x.clone()


_after.register_fake(lambda x, earlier: torch.empty_like(x))


def _start() -> str:
    """Joins the launcher's job, unless the caller has, and names this rank's kind of card."""
    if not dist.is_initialized():
        if (place := launch("torch")).comm != "torch":
            raise ValueError(
                "parallelize runs on every rank of a job; start this program with torchrun"
            )
        kind = next(kind for kind in _BACKENDS if getattr(torch, kind).is_available())
        if kind != "cpu":
            getattr(torch, kind).set_device(place.local_rank)
        dist.init_process_group(_BACKENDS[kind])
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    backend = str(dist.get_backend())
    usable = [kind for kind in _BACKENDS if getattr(torch, kind).is_available()]
    return next((kind for kind in usable if _BACKENDS[kind] in backend), usable[0])


class Torch(Framework):
    splits_outputs = True

    def __init__(self) -> None:
        super().__init__()
        kind = _start()
        card = 0 if kind == "cpu" else getattr(torch, kind).current_device()
        self.layer = TorchLayer(kind, [card], None)
        self.device = self.layer.places[card]
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.store = dist.distributed_c10d._get_default_store()
        self.activations = {
            "silu": F.silu,
            "silu_grad": lambda x, grad: _ATEN.silu_backward(grad, x),
            "gelu": F.gelu,
            "gelu_grad": lambda x, grad: _ATEN.gelu_backward(grad, x),
            "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
            "gelu_tanh_grad": lambda x, grad: _ATEN.gelu_backward(grad, x, approximate="tanh"),
        }
        self.mesh = functools.cache(self._mesh)
        self.spec = functools.cache(self._spec)

    def join(self, mesh: Mesh) -> None:
        self.mesh(mesh)

    def new_group(self, members: list[int]) -> Group:
        group = dist.group.WORLD if len(members) == self.size else dist.new_group(members)
        return (len(members), group.group_name) if self.rank in members else None

    def all_gather(self, x: Tensor, group: Group) -> Pending:
        return _COLLECTIVES.all_gather_into_tensor(x, *group)

    def reduce_scatter(self, x: Tensor, reduce: str, group: Group) -> Pending:
        return _COLLECTIVES.reduce_scatter_tensor(x, reduce.replace("prod", "product"), *group)

    def all_reduce(self, x: Tensor, reduce: str, group: Group) -> Pending:
        return _COLLECTIVES.all_reduce(x, reduce.replace("prod", "product"), group[1])

    def all_to_all(self, x: Tensor, sent: list[int], taken: list[int], group: Group) -> Pending:
        return _COLLECTIVES.all_to_all_single(x, taken, sent, group[1])

    def wait(self, pending: Pending) -> Tensor:
        return _COLLECTIVES.wait_tensor(pending)

    def broadcast(self, x: Tensor) -> Tensor:
        copy = x.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        dist.broadcast(copy.reshape(-1).view(torch.uint8), 0)
        return copy

    def first_draw(self) -> Tensor:
        return self.broadcast(torch.randint(2**62, [], device="cpu")).cpu()

    def _mesh(self, mesh: Mesh) -> Any:
        return DeviceMesh(self.device.type, id_grid(mesh), mesh_dim_names=mesh.names)

    def _spec(self, spec: TensorSpec, dtype: Any) -> Any:
        with unset_fake_temporarily():  # A compiler may be the first to ask.
            mesh, placements = to_torch(spec, self.mesh(spec.mesh))
        strides = torch._prims_common.make_contiguous_strides_for(spec.shape)
        return DTensorSpec(
            mesh, tuple(placements), TensorMeta(torch.Size(spec.shape), strides, dtype)
        )

    def has_layout(self, spec: TensorSpec) -> bool:
        return True

    def distributed(self, local: Tensor, spec: TensorSpec) -> Tensor:
        return DTensor(local, self.spec(spec, local.dtype), requires_grad=False)

    def is_distributed(self, x: Tensor) -> bool:
        return isinstance(x, DTensor)

    def local(self, x: Tensor) -> Tensor:
        return (x._local_tensor if isinstance(x, DTensor) else x).detach()

    def whole(self, x: Tensor) -> Tensor:
        if isinstance(x, DTensor):
            return x.full_tensor()
        return x.to(self.device)

    def assign(self, target: Tensor, x: Tensor) -> None:
        with torch.no_grad():
            target.copy_(x)

    def version(self, x: Tensor) -> int:
        return int(x._version)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)

    def has_values(self, x: Tensor) -> bool:
        return not x.is_meta

    def initialise(self, model: Any, module: Any, name: str) -> None:
        # A model of transformers knows how to make a table that no checkpoint has.
        before = module._buffers[name]
        if hasattr(model, "_init_weights") and before.is_floating_point():
            module._buffers[name] = torch.full_like(before, torch.nan, device="cpu")
            model._init_weights(module)
            if module._buffers[name].isnan().any():
                module._buffers[name] = before

    def wants_grad(self, x: Tensor) -> bool:
        return bool(x.requires_grad)

    def stand_in(self, spec: TensorSpec, role: str, wants_grad: bool) -> Any:
        x = torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
        return (
            torch.nn.Parameter(x, wants_grad) if role == "weight" else x.requires_grad_(wants_grad)
        )

    def parameter(self, x: Tensor, old: Tensor) -> Tensor:
        # swap_tensors cannot turn a tensor into a DTensor, which has slots.
        made = torch.nn.Parameter(x, old.requires_grad)
        vars(made).update({key: value for key, value in vars(old).items() if key != REPLACED})
        for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            if (hooks := getattr(old, name)) is not None:
                setattr(made, name, hooks)
        setattr(old, REPLACED, True)
        return made

    def modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        yield from (model.named_modules(remove_duplicate=False))

    def watch(self, model: Any, hook: Callable[[Any, Any, Any], None]) -> Any:
        return model.register_forward_hook(hook)

    def stored_shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        if not (path / ".metadata").exists():
            raise ValueError(f"weights: {path} holds no safetensors and no distributed checkpoint")
        entries = checkpoint.FileSystemReader(path).read_metadata().state_dict_metadata
        return {key: tuple(entry.size) for key, entry in entries.items() if hasattr(entry, "size")}

    def load(self, path: Path, tensors: dict[str, Tensor]) -> None:
        checkpoint.load(tensors, checkpoint_id=path)

    def run_unseen(
        self, call: Callable[..., list[Tensor]], results: Sequence[tuple[str, int]]
    ) -> Callable[..., Sequence[Tensor]]:
        return _Unseen(
            call, [(getattr(torch, dtype), size) for dtype, size in results], self.device
        )

    def keep_apart(self, values: dict[int, Tensor], again: Collection[int], grad: Tensor) -> None:
        for value in again if is_fake(grad) else ():
            values[value] = _after(values[value], grad)

    def as_planned(self) -> AbstractContextManager[object]:
        is_on = torch.is_autocast_enabled(self.device.type)
        return (
            torch.autocast(self.device.type, enabled=False) if is_on else contextlib.nullcontext()
        )

    @contextlib.contextmanager
    def as_usual(self) -> Iterator[None]:
        with torch.inference_mode(False), self.as_planned():
            yield

    def generator(self) -> Any:
        generator = torch.default_generator
        if self.device.type != "cpu":
            generator = getattr(torch, self.device.type).default_generators[self.device.index]
        return generator

    def uniform(self, size: int) -> Tensor:
        return torch.rand(size, dtype=torch.float32, device=self.device)

    def gradients(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor]:
        with torch.enable_grad():
            leaves = [x.detach().requires_grad_() for x in inputs]
            return list(torch.autograd.grad(function(*leaves), leaves, grad))

    def concat(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        return torch.cat(list(parts), dim)

    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self.device)

    def select(self, x: Tensor, ids: Tensor, dim: int) -> Tensor:
        return x.index_select(dim, ids)

    def address(self, x: Tensor) -> int:
        return int(x.untyped_storage()._cdata)

    def add_rows(self, total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        # On a card only the second adds in a fixed order.
        if self.device.type == "cpu":
            return total.index_add_(0, ids, rows)
        return total.index_put_((ids,), rows, accumulate=True)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, causal: bool, scale: float, rate: float
    ) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        is_grouped = q.shape[1] != k.shape[1]
        if (
            is_grouped and mask is not None and self.device.type != "cpu"
        ):  # No fused kernel takes both.
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, mask, rate, causal, scale=scale, enable_gqa=is_grouped
        )
        return out.transpose(1, 2)

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Sequence[Tensor]:
        out, mean, inverse = torch.native_layer_norm(x, weight.shape, weight, bias, epsilon)
        return out, mean, inverse.pow(-2) - epsilon

    def layer_norm_grad(
        self,
        x: Tensor,
        weight: Tensor,
        mean: Tensor,
        variance: Tensor,
        grad: Tensor,
        epsilon: float,
    ) -> Sequence[Tensor]:
        statistics = mean.reshape(-1, 1), (variance + epsilon).rsqrt().reshape(-1, 1)
        return list(
            _ATEN.native_layer_norm_backward(
                grad, x, weight.shape, *statistics, weight, weight, [True] * 3
            )
        )

    def fuses_rms_norm(self, dtype: str) -> bool:
        return bool(self.device.type != "cpu")
