"""The layer over Paddle. Its CPU build runs the same calls as its XPU and GPU builds."""

import contextlib
import functools
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle.base import core
from paddle.incubate.nn.functional import fused_rms_norm

from .._arrays import numpy_dtype
from .layer import COMMON_FUNCTIONS, COMPARISONS, DTYPES, FLOATS, Layer, Tensor
from .settings import STRIDE_FLAG, Settings

_LINEAR = "fused_gemm_epilogue"
# For each of Paddle's activations, the multiple that n must be.
_EPILOGUES = {"none": 1, "relu": 128, "gelu": 8}
_VAR_TYPES = {"FP64": "float64", "FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


def count_cards(kind: str) -> int | None:
    """None if this build has no such cards."""
    if kind == "xpu":
        return int(paddle.device.xpu.device_count()) if paddle.is_compiled_with_xpu() else None
    if kind == "gpu":
        return int(paddle.device.cuda.device_count()) if paddle.is_compiled_with_cuda() else None
    return 1


def xpu_listing(op_list: Mapping[str, Iterable[Any]]) -> dict[str, set[str]]:
    """By kernel, from a card's list. That has legacy names, in which `sum` is another op.

    An op also runs on the CPU if XPU_BLACK_LIST names it, or the build has no kernel for it.
    """
    banned = os.environ.get("XPU_BLACK_LIST", "").split(",")
    listing: dict[str, set[str]] = {}
    for legacy, types in op_list.items():
        kernel = core._get_phi_kernel_name(legacy)
        dtypes = {_VAR_TYPES.get(t.name, t.name.lower()) for t in types if legacy not in banned}
        listing.setdefault(kernel, set()).update(dtypes & _registered("xpu").get(kernel, set()))
    return listing


@functools.cache
def _registered(kind: str) -> dict[str, set[str]]:
    """From keys such as "(CPU, Undefined(AnyLayout), float32)". A flag turns STRIDED ones off."""
    key = re.compile(rf"\({kind.upper()}(?:DNN)?, (?!STRIDED).*, (\w+)\)")
    listing = {
        kernel: {match[1] for match in map(key.fullmatch, keys) if match}
        for kernel, keys in core._get_registered_phi_kernels("all").items()
    }
    cpuinfo = Path("/proc/cpuinfo")
    if kind == "cpu" and not (cpuinfo.exists() and "avx512f" in cpuinfo.read_text()):
        # The wheel registers them on any CPU, but they are compiled for AVX-512.
        listing["fused_rms_norm_quant"] = listing["rms_norm"] = set()
    return listing


def _matmul(x: Tensor, y: Tensor) -> Tensor:
    """Paddle's own rounds integers to float32 on the way."""
    if x.dtype not in (paddle.int32, paddle.int64):
        return paddle.matmul(x, y)
    terms = (x[..., k : k + 1] * y[..., k : k + 1, :] for k in range(x.shape[-1]))
    return functools.reduce(operator.add, terms)


def _cast_on_cpu(x: Tensor, dtype: Any) -> Tensor:
    """Paddle's own makes float16 values of up to 2^-14 out of some that are near 2^-80."""
    if dtype == paddle.float16 and x.dtype in (paddle.float64, paddle.float32, paddle.bfloat16):
        x = paddle.cast(x, "float32") if x.dtype == paddle.bfloat16 else x
        x = paddle.where(paddle.abs(x) < 2.0**-26, x * 0, x)
    return paddle.cast(x, dtype)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{
        name: getattr(paddle, name)
        for name in (*COMMON_FUNCTIONS, *COMPARISONS, "cast", "expand", "transpose")
    },
    "matmul": _matmul,
    "sum": lambda x, axes: paddle.sum(x, axes, keepdim=True),
    "max": lambda x, axes: paddle.max(x, axes, keepdim=True),
    "min": lambda x, axes: paddle.min(x, axes, keepdim=True),
    "prod": lambda x, axes: paddle.prod(x, axes, keepdim=True),
    "where": lambda x, y, condition: paddle.where(condition, x, y),
    "index_select": lambda x, rows: paddle.index_select(x, rows),
    "elementwise_pow": lambda x, y: paddle._C_ops.elementwise_pow(x, y),
    "gelu": paddle.nn.functional.gelu,
}


@contextlib.contextmanager
def _set_device(device: str) -> Iterator[None]:
    """For versions without device_guard."""
    before = paddle.get_device()
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(before)


def _own(activation: str) -> str:
    """Paddle's name, which is the same for both forms of gelu."""
    return activation.removesuffix("_tanh")


class PaddleLayer(Layer):
    def __init__(self, kind: str, cards: list[int], settings: Settings | None) -> None:
        """Without `settings`, it leaves those of the process alone."""
        if not paddle.in_dynamic_mode():
            raise ValueError("Paddle is in static mode; call paddle.disable_static() first")
        self.functions = _FUNCTIONS | ({"cast": _cast_on_cpu} if kind == "cpu" else {})
        self.native_dtypes = {name: getattr(paddle, name) for name in DTYPES}
        super().__init__("paddle", kind, cards)
        place = {"xpu": paddle.XPUPlace, "gpu": paddle.CUDAPlace}.get(kind)
        self.places = {card: place(card) if place else paddle.CPUPlace() for card in cards}
        self._device_guard = getattr(paddle.device, "device_guard", None)
        # Paddle read the environment when it loaded, which may have been before we set it.
        if settings and (settings.use_stride_kernel is not None or kind == "xpu"):
            on = os.environ[STRIDE_FLAG].lower() in ("1", "true", "t", "yes", "y")
            paddle.set_flags({STRIDE_FLAG: on})
        if kind != "xpu":
            self.listing = _registered(kind)
            if kind == "gpu" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
                self.gemm = "tf32"
            return
        version = core.get_xpu_device_version(cards[0])
        self.listing = xpu_listing(core.get_xpu_device_op_list(version))
        self.quantises = True
        if settings:
            self.gemm = settings.xpu_gemm(has_tf32=version >= core.XPUVersion.XPU3)

    @contextlib.contextmanager
    def guard(self, card: int) -> Iterator[None]:
        own = self._device_guard
        with own(self.places[card]) if own else _set_device(self.card_name(card)):
            # An op runs on the current card, wherever its inputs are. The guard only says which is
            # expected. A function of Paddle's then switches to it, but a slice or `+` would not.
            if self.kind != "cpu":
                paddle.empty([1])
            yield

    def __call__(self, primitive: str, x: Tensor, *arguments: object) -> Tensor:
        if primitive == "sqrt":  # Paddle's gives NaN for infinity.
            infinity = self.number(np.inf, self.dtype(x), len(x.shape))
            return self.where(self("less_equal", infinity, x), x, super().__call__(primitive, x))
        if primitive == "exp":  # Paddle's never falls below a quarter of the least normal number.
            dtype = self.dtype(x)
            least = self.number(np.log(np.finfo(dtype).tiny / 4), dtype, len(x.shape))
            return self.where(self("less_than", x, least), 0, super().__call__(primitive, x))
        if primitive not in ("equal", "not_equal") or self.dtype(x) not in FLOATS:
            return super().__call__(primitive, x, *arguments)
        # Paddle calls floats equal if they are within 1e-8.
        same = self(
            "bitwise_and", self("less_equal", x, *arguments), self("less_equal", *arguments, x)
        )
        if primitive == "equal":
            return same
        return self("equal", self.cast(same, "int32"), self.number(0, "int32", len(same.shape)))

    def upload(self, array: NDArray[Any], dtype: str) -> Tensor:
        # Paddle and NumPy pass bfloat16 as uint16.
        bits = array.view(np.uint16) if dtype == "bfloat16" else array
        return paddle.to_tensor(bits, place=self.places[self.card])

    def download(self, tensor: Tensor) -> NDArray[Any]:
        array: NDArray[Any] = tensor.numpy().view(numpy_dtype(self.dtype(tensor)))
        return array

    def empty(self, size: int, dtype: str) -> Tensor:
        return paddle.empty([size], self.native_dtypes[dtype])

    def fetch(self, tensor: Tensor) -> Tensor:
        return tensor._copy_to(self.places[self.card], True)

    def synchronize(self, card: int) -> None:
        if self.kind != "cpu":  # For which Paddle raises.
            paddle.device.synchronize(self.card_name(card))

    def gradients(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor]:
        leaves = [tensor.detach() for tensor in inputs]
        for leaf in leaves:
            leaf.stop_gradient = False
        with paddle.enable_grad():
            return [made.detach() for made in paddle.grad([function(*leaves)], leaves, [grad])]

    def _listed(self, kernel: str, dtype: str, grad: bool) -> str | None:
        name = f"{kernel}_grad" if grad else kernel
        return name if self.has(kernel, dtype) and self.has(name, dtype) else None

    def linear_kernel(self, dtype: str, activation: str, n: int, grad: bool) -> str | None:
        if activation not in ("none", "relu", self.fused_gelu) or n % _EPILOGUES[_own(activation)]:
            return None
        return self._listed(_LINEAR, dtype, grad)

    def linear(
        self, x: Tensor, y: Tensor, bias: Tensor, trans_x: bool, trans_y: bool, activation: str
    ) -> Tensor:
        if trans_y and not y.stop_gradient:
            # The XPU's gradient kernel is thought to fail for a transposed y that is not square.
            y, trans_y = self("transpose", y, [1, 0]), False
        # Never its reserve_space: the XPU does not write it, and CUDA keeps a bit mask there.
        return paddle._C_ops.fused_gemm_epilogue(x, y, bias, trans_x, trans_y, _own(activation))[0]

    def norm_kernel(self, dtype: str, grad: bool) -> str | None:
        # Before Paddle 3.3 the first of these went by the name of the second.
        quant = self._listed("fused_rms_norm_quant", dtype, grad)
        return quant or self._listed("rms_norm", dtype, grad)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float, grad: bool) -> Tensor:
        # Never their inv_var, which on XPU is thought not to be 1/rms.
        quant = self._listed("fused_rms_norm_quant", self.dtype(x), grad)
        if not quant and hasattr(paddle._C_ops, "fused_rms_norm_quant"):
            made = paddle.nn.functional.rms_norm(x, [x.shape[1]], weight, epsilon)
        else:
            made = fused_rms_norm(x, weight, None, epsilon, 1)
        return made[0] if isinstance(made, tuple | list) else made  # Newer builds give it alone.


LAYER = PaddleLayer
