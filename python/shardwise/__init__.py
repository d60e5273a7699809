"""Infers how an op shards over a device mesh, and checks the answer by running it."""

from ._audit.report import Audit
from ._audit.sweep import audit_rule
from ._core import (
    Cluster,
    CostModel,
    DistAttr,
    Estimate,
    Failure,
    Graph,
    GraphTensor,
    Mesh,
    Plan,
    Report,
    Step,
    TensorSpec,
    __version__,
    autoshard,
    check_claim,
    estimate,
    infer_backward,
    infer_forward,
    infer_grad,
    ops,
    propagate,
    reshard,
    run,
    strategies,
    verify,
)
from ._device import Device
from ._documents import Dump, infer, load, save
from ._dump import dump
from ._import import import_model
from ._interop import from_framework, to_jax, to_paddle, to_torch
from ._operands import Operands, RunResult
from ._parallelize import parallelize
from ._picture import Picture, show
from ._register import register_op

__all__ = [
    "Audit",
    "Cluster",
    "CostModel",
    "Device",
    "DistAttr",
    "Dump",
    "Estimate",
    "Failure",
    "Graph",
    "GraphTensor",
    "Mesh",
    "Operands",
    "Picture",
    "Plan",
    "Report",
    "RunResult",
    "Step",
    "TensorSpec",
    "__version__",
    "audit_rule",
    "autoshard",
    "check_claim",
    "dump",
    "estimate",
    "from_framework",
    "import_model",
    "infer",
    "infer_backward",
    "infer_forward",
    "infer_grad",
    "load",
    "ops",
    "parallelize",
    "propagate",
    "register_op",
    "reshard",
    "run",
    "save",
    "show",
    "strategies",
    "to_jax",
    "to_paddle",
    "to_torch",
    "verify",
]
