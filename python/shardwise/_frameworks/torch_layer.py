"""The layer over PyTorch. Kunlunxin's build of it shows the P800 as `cuda`."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._arrays import numpy_dtype
from .layer import COMMON_FUNCTIONS, DTYPES, FLOATS, Layer, Tensor
from .settings import Settings


def count_cards(kind: str) -> int | None:
    """None if this build has no such cards."""
    if kind == "cpu":
        return 1
    cards = getattr(torch, kind, None)
    if cards is None:
        return None
    count = int(cards.device_count())
    return count if count or cards._is_compiled() else None


def _prod(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in (*COMMON_FUNCTIONS, "matmul")},
    "elementwise_pow": torch.pow,
    "equal": torch.eq,
    "not_equal": torch.ne,
    "less_than": torch.lt,
    "less_equal": torch.le,
    "cast": torch.Tensor.to,
    "expand": torch.Tensor.expand,
    "transpose": torch.permute,
    "sum": lambda x, axes: x.sum(axes, keepdim=True),
    "max": lambda x, axes: x.amax(axes, keepdim=True),
    "min": lambda x, axes: x.amin(axes, keepdim=True),
    "prod": _prod,
    "where": lambda x, y, condition: torch.where(condition, x, y),
    "index_select": lambda x, rows: x.index_select(0, rows),
    "gelu": lambda x, tanh: torch.nn.functional.gelu(x, approximate="tanh" if tanh else "none"),
}


def _uses_tf32(matmul: Any, precision: str | None) -> bool:
    """Sets it first, if a precision is given. Reading allow_tf32 raises beside fp32_precision."""
    newer = hasattr(matmul, "fp32_precision")
    name, off, on = ("fp32_precision", "ieee", "tf32") if newer else ("allow_tf32", False, True)
    if precision is not None:
        setattr(matmul, name, on if precision == "fast" else off)
    return bool(getattr(matmul, name) == on)


class TorchLayer(Layer):
    def __init__(self, kind: str, cards: list[int], settings: Settings | None) -> None:
        """Without `settings`, it leaves those of the process alone."""
        self.functions = _FUNCTIONS
        self.native_dtypes = {name: getattr(torch, name) for name in DTYPES}
        super().__init__("torch", kind, cards)
        self.places = {card: torch.device(self.card_name(card)) for card in cards}
        self.passes_nan = importlib.util.find_spec("torch_xmlir") is None
        if kind != "cuda" or settings is None:
            return
        matmul = torch.backends.cuda.matmul
        # Half types accumulate in float32.
        matmul.allow_fp16_reduced_precision_reduction = False
        matmul.allow_bf16_reduced_precision_reduction = False
        self.quantises = importlib.util.find_spec("torch_xmlir") is not None
        fast = self.quantises and os.environ["XMLIR_MATMUL_FAST_MODE"] != "0"
        if _uses_tf32(matmul, settings.gemm_precision) or fast:
            self.gemm = "tf32"

    def has(self, primitive: str, dtype: str) -> bool:
        if self.kind == "cpu":
            return True
        if dtype == "float64" and self.kind == "xpu":
            return bool(torch.xpu.get_device_properties(self.cards[0]).has_fp64)
        if dtype == "float64" and self.quantises:
            return False
        return primitive != "matmul" or dtype in FLOATS

    def guard(self, card: int) -> AbstractContextManager[object]:
        if self.kind == "cpu":
            return contextlib.nullcontext()
        guard: AbstractContextManager[object] = getattr(torch, self.kind).device(card)
        return guard

    def upload(self, array: NDArray[Any], dtype: str) -> Tensor:
        if dtype == "bfloat16":  # Which PyTorch and NumPy cannot pass to each other.
            return self.upload(array.view(np.int16), "int16").view(torch.bfloat16)
        return torch.from_numpy(array.copy()).to(self.places[self.card])

    def download(self, tensor: Tensor) -> NDArray[Any]:
        dtype = self.dtype(tensor)
        bits = tensor.view(torch.int16) if dtype == "bfloat16" else tensor
        array: NDArray[Any] = bits.cpu().numpy().view(numpy_dtype(dtype))
        return array

    def empty(self, size: int, dtype: str) -> Tensor:
        return torch.empty(size, dtype=self.native_dtypes[dtype], device=self.places[self.card])

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.places[self.card])

    def synchronize(self, card: int) -> None:
        if self.kind != "cpu":
            getattr(torch, self.kind).synchronize(card)

    def gradients(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor]:
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [tensor.clone().requires_grad_() for tensor in inputs]
            return list(torch.autograd.grad(function(*leaves), leaves, grad))

    def linear_kernel(self, dtype: str, activation: str, n: int, grad: bool) -> str | None:
        if dtype not in FLOATS or activation not in ("none", "relu", self.fused_gelu):
            return None
        return "addmm backward" if grad else "addmm"

    def linear(
        self, x: Tensor, y: Tensor, bias: Tensor, trans_x: bool, trans_y: bool, activation: str
    ) -> Tensor:
        x, y = x.T if trans_x else x, y.T if trans_y else y
        if activation == "none":
            return torch.addmm(bias, x, y)
        return torch._addmm_activation(bias, x, y, use_gelu=activation != "relu")

    def norm_kernel(self, dtype: str, grad: bool) -> str | None:
        if not hasattr(torch.nn.functional, "rms_norm"):  # New in 2.4.
            return None
        return "rms_norm backward" if grad else "rms_norm"

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, grad: bool) -> Tensor:
        return torch.nn.functional.rms_norm(x, [x.shape[1]], weight, epsilon)


LAYER = TorchLayer
