"""The parts of a report's setup that only Python knows: versions, and the environment."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

from . import _core

_Queries: TypeAlias = dict[str, Callable[[], object]]

# Those that steer a framework, a driver, an engine or Shardwise.
_VARIABLES = re.compile(
    r"(FLAGS|XPU|XPUAPI|XPULINK|XMLIR|BKCL|NCCL|GLOO|CUBLAS|SHARDWISE)_\w+"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|NVIDIA_TF32_OVERRIDE",
    re.ASCII,
)
# A report is made to be handed on.
_SECRET = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|KEY", re.IGNORECASE)
_TOOL_SECONDS = 20


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def environment() -> dict[str, str]:
    """Without the card that Paddle's launcher chose, which differs from process to process."""
    return {
        name: _text(value)
        for name, value in sorted(os.environ.items())
        if _VARIABLES.fullmatch(name)
        and not _SECRET.search(name)
        and not name.startswith("FLAGS_selected_")
    }


@cache
def _driver(tool: str) -> str:
    """No framework tells the driver's version. The vendor's tool has it in its heading."""
    import subprocess

    try:
        shown = subprocess.run(
            [tool], stdin=subprocess.DEVNULL, capture_output=True, timeout=_TOOL_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        shown = b""
    match = re.search(rb"Driver Version: *([\w.]+)", shown)
    return match[1].decode() if match else f"unknown, since {tool} did not tell"


def _paddle(paddle: Any, kind: str, card: int) -> _Queries:
    parts = ("xpu_xre", "xpu_xccl", "xpu_xhpc", "cuda", "nccl")
    found: _Queries = {p: partial(getattr, paddle.version, f"{p}_version", None) for p in parts}
    found["paddle_commit"] = lambda: paddle.version.commit
    if kind == "xpu":
        found["card"] = lambda: paddle.base.core.get_xpu_device_version(card)
        found["driver"] = partial(_driver, "xpu-smi")
    elif kind == "gpu":
        found["card"] = lambda: paddle.device.cuda.get_device_name(card)
        found["driver"] = partial(_driver, "nvidia-smi")
    return found


def _torch(torch: Any, kind: str, card: int) -> _Queries:
    found: _Queries = {p: partial(getattr, torch.version, p, None) for p in ("cuda", "hip")}
    if kind in ("cuda", "xpu"):
        found["card"] = lambda: getattr(torch, kind).get_device_properties(card).name
    if kind == "xpu":
        found["driver"] = lambda: torch.xpu.get_device_properties(card).driver_version
    elif kind == "cuda" and not found["hip"]():
        kunlunxin = importlib.util.find_spec("torch_xmlir") is not None
        found["driver"] = partial(_driver, "xpu-smi" if kunlunxin else "nvidia-smi")
    return found


def versions(device: str, card: int, comm: str) -> dict[str, str]:
    """Of what an opened device and its communicator run on. `card` is one of this process's."""
    found: dict[str, object] = {"python": sys.version.split()[0]}
    framework, _, kind = device.partition(":")
    for name, read in (("paddle", _paddle), ("torch", _torch)):
        if name not in (framework, comm):
            continue
        module = sys.modules[name]
        found[name] = module.__version__
        for part, query in read(module, kind if name == framework else "cpu", card).items():
            try:
                found[part] = query()
            except Exception as error:  # A vendor's build may lack a call. The check still counts.
                found[part] = f"unknown: {error}"
    # Paddle writes the last two for a part that it was built without.
    return {name: _text(v) for name, v in found.items() if str(v) not in ("None", "False", "0")}


def card_memory(device: str, card: int, ranks: int) -> float:
    """In bytes. The ranks on a CPU share the machine's."""
    framework, _, kind = device.partition(":")
    if device == "host" or kind == "cpu":
        return _core.memory_limit() / ranks
    if device == "paddle:xpu":
        return float(sys.modules["paddle"].device.xpu.memory_total(card))
    if framework not in ("paddle", "torch"):
        raise ValueError(f"device {device!r} does not tell its cards' memory; give --memory")
    module = sys.modules[framework]
    cards = module.device.cuda if framework == "paddle" else getattr(module, kind)
    return float(cards.get_device_properties(card).total_memory)
