"""Runs eager Paddle on four CPU ranks, as a 2x2 mesh. Each writes how its result lies and what it
holds, or the error, beside the unsharded result."""

import json
from pathlib import Path

import paddle
import paddle.distributed as dist
import paddle.nn.functional as F
from paddle import _C_ops as C

import shardwise as sw

dist.init_parallel_env()
MESH = sw.Mesh([2, 2])


def numbers(*shape):
    return (1 + paddle.arange(int(paddle.to_tensor(shape).prod()))).astype("float32").reshape(shape)


def depthwise(x, w):
    return C.depthwise_conv2d(x, w, [1, 1], [0, 0], "EXPLICIT", 2, [1, 1], "NCHW")


ROW, PLACES = (numbers(1, 4), "S(1)"), (paddle.to_tensor([1, 0]), "S(0)")
IMAGE, TAPS = (numbers(1, 2, 4, 1), "S(2)"), (numbers(2, 2, 2, 1), "R")
CHANNELS, EACH = (numbers(2, 2, 2, 2), "S(1)"), (numbers(2), "R")
WRITES = (numbers(2, 2), "R"), PLACES, (numbers(2, 2), "S(0)")
# An op and its inputs, with their placements on the second axis, or on both.
RUNS = {
    "conv2d": (F.conv2d, IMAGE, TAPS),
    "depthwise_conv2d": (depthwise, IMAGE, (numbers(2, 1, 2, 1), "R")),
    "conv2d_transpose": (F.conv2d_transpose, IMAGE, TAPS),
    "conv3d": (F.conv3d, (numbers(1, 1, 1, 4, 1), "S(3)"), (numbers(1, 1, 1, 2, 1), "R")),
    "label_smooth": (F.label_smooth, ROW),
    "amax": (lambda x: paddle.amax(x, 1), ROW),
    "amin": (lambda x: paddle.amin(x, 1), ROW),
    "frobenius_norm": (lambda x: C.frobenius_norm(x, [1], False, False), ROW),
    "p_norm": (lambda x: C.p_norm(x, 2.0, 1, 1e-12, False, False), ROW),
    "logsumexp": (lambda x: paddle.logsumexp(x, 1), ROW),
    "mean_all": (C.mean_all, (numbers(3, 1), "S(0)")),
    "strided_slice": (
        lambda x: paddle.strided_slice(x, [1], [0], [3], [2]),
        (numbers(1, 6), "S(1)"),
    ),
    "unbind": (lambda x: paddle.unbind(x, 1)[0], (numbers(2, 2), "P")),
    "gather": (lambda x, at: paddle.gather(x, at, 1), (numbers(2, 2), "S(0)"), PLACES),
    "scatter": (paddle.scatter, *WRITES),
    "scatter_nd_add": (lambda x, at, y: paddle.scatter_nd_add(x, at.unsqueeze(1), y), *WRITES),
    "one_hot": (lambda x: F.one_hot(x, 4), (paddle.arange(4), "S(0,order=1),S(0,order=0)")),
    "batch_norm": (lambda *x: F.batch_norm(*x, training=True), CHANNELS, *[EACH] * 4),
    "instance_norm": (lambda x, *y: F.instance_norm(x, None, None, *y), CHANNELS, EACH, EACH),
}


def sharded(x, placements):
    both = placements if "," in placements else f"R,{placements}"
    spec = sw.TensorSpec.from_placements(x.shape, MESH, both)
    return dist.shard_tensor(x.clone(), *sw.to_paddle(spec))


found = {}
for name, (op, *inputs) in RUNS.items():
    found[name] = {"expected": op(*(x.clone() for x, _ in inputs)).tolist()}
    try:
        result = op(*(sharded(*each) for each in inputs))
        found[name]["placements"] = sw.from_framework(result).placements
        found[name]["held"] = result._local_value().tolist()
    except (ValueError, RuntimeError) as error:
        found[name]["error"] = str(error)
Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(found))
dist.barrier()
