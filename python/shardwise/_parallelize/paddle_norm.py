"""Mends Paddle's norm of a split tensor, on which `clip_grad_norm_` rests."""

from __future__ import annotations

import functools
from typing import Any

import paddle
import paddle.distributed as dist


@functools.cache
def mend_norm() -> None:
    """Its rule for `p_norm` adds up the shards' norms, so that op gets the tensor gathered."""
    p_norm = paddle._C_ops.p_norm

    def of_whole(x: Any, *args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode() and x.is_dist():
            x = dist.reshard(x, x.process_mesh, [dist.Replicate()] * x.process_mesh.ndim)
        return p_norm(x, *args, **kwargs)

    paddle._C_ops.p_norm = of_whole
