"""What the table of ops says, so that an op which is one line there needs none in the tests."""

import functools

import shardwise as sw
from shardwise._core import facts, own_name, signature

FLOATS = ("float64", "float32", "float16", "bfloat16")
DTYPES = (*FLOATS, "int64", "int32", "int16", "int8", "uint8", "bool")
# The built-in ones: tests register more.
OPS = tuple(op for op in sw.ops() if own_name(op) == op and facts(op.removesuffix("_grad"))[0])
FORWARD_OPS = tuple(op for op in OPS if not op.endswith("_grad"))
WITHOUT_INPUTS = tuple(op for op in FORWARD_OPS if not signature(op)[0])


def _family(title, inputs):
    return tuple(op for op in FORWARD_OPS if (facts(op)[0], signature(op)[0]) == (title, inputs))


def _needs_no_attrs(op):
    return not any(required for _, _, required, _ in signature(op)[2])


UNARY = tuple(filter(_needs_no_attrs, _family("Elementwise ops", ["x"])))
BINARY = _family("Elementwise ops", ["x", "y"])
REDUCTIONS = tuple(
    op for op in _family("Reductions", ["x"]) if [a[0] for a in signature(op)[2][:1]] == ["axis"]
)


# They have so many strategies, or such long kernels, that a sweep takes seconds.
_COSTLY = ("attention", "flashmask", "conv", "einsum_grad", "erfinv", "experts", "moe_", "topk")
COSTLY = tuple(op for op in OPS if op.startswith((*_COSTLY, "put_along_axis", "roi_align")))
# Their rules differ from those of the ops that are left only in the partials that they carry.
ALIKE = {*UNARY, *BINARY} - {"relu", "exp", "add", "multiply", "divide", "maximum", "logical_and"}
ALIKE |= {f"{op}_grad" for op in ALIKE}


@functools.cache
def takes(op, dtype):
    def stop(*_):
        raise StopIteration

    try:
        sw.verify(op, mesh=[2], dtype=dtype, progress=stop)
    except ValueError:
        return False
    except StopIteration:
        pass
    return True


def usual_dtype(op, float_type="float32"):
    return float_type if takes(op, float_type) else "int32"
