"""The kernels that a framework runs by its own, in the place of their bodies."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .call import Call, Labels, Operand, arrange
from .layer import FLOATS, NUMBERS, Tensor, accumulator


def _matrices(operand: Operand, groups: list[Labels], dtype: str) -> Tensor:
    """With a dim for each group of factors, summed over the factors in none."""
    layer, sizes = operand.shard.layer, operand.sizes
    order = sum(groups, ())
    alone = tuple(f for f in sizes if f not in order)
    tensor = operand.along(order + alone)
    if alone:
        tensor = layer.reduce("sum", layer.widen(tensor), range(len(order), len(sizes)))
    return layer.cast(tensor, dtype).reshape([math.prod(sizes[f] for f in g) for g in groups])


def contract(call: Call) -> None:
    """A two-operand einsum as one batched matrix product."""
    layer, out = call.layer, call.output
    a, b, *bias = call.present
    in_a, in_b, in_out = a.sizes, b.sizes, out.sizes
    order = tuple(in_out)
    if order and order[-1] not in in_b:  # The product then comes out as the output lies.
        a, b, in_a, in_b = b, a, in_b, in_a
    if a.shard.size == 0 or b.shard.size == 0:
        result = layer.full([1] * max(len(order), 1), 0, accumulator(a.dtype))
    else:
        # A dim that broadcasts has no factor, so the other operand's becomes part of m or n, and
        # the framework never broadcasts a batch.
        batch = tuple(f for f in order if f in in_a and f in in_b)
        m = tuple(f for f in order if f in in_a and f not in in_b)
        n = tuple(f for f in order if f in in_b and f not in in_a)
        k = tuple(f for f in in_a if f in in_b and f not in in_out)
        native = (
            a.dtype in FLOATS
            and layer.has("matmul", a.dtype)
            and len(in_a) + len(in_b) == len(2 * (batch + k) + m + n)
        )
        dtype = a.dtype if native else accumulator(a.dtype)
        lead = [batch] if batch else []
        product = layer(
            "matmul", _matrices(a, [*lead, m, k], dtype), _matrices(b, [*lead, k, n], dtype)
        )
        labels = batch + m + n
        result = arrange(layer, product, tuple(in_out[f] for f in labels), labels, order)
    if bias:
        result = layer.widen(result) + layer.widen(bias[0].along(order))
    out.store(layer.expand(result, list(in_out.values()) or [1]))


def gelu(call: Call, tanh: bool) -> None:
    """Or its gradient, by autograd. Operands that lie unlike are left to the body."""
    layer, out = call.layer, call.output
    if any(x.labels != out.labels for x in call.present):
        return call.run_body()
    x, *grad = (layer.widen(operand.shard.tensor) for operand in call.present)
    if not grad:
        return out.store(layer("gelu", x, tanh))
    layer.expect("gelu_grad", x)
    ones = layer.full(x.shape, 1, layer.dtype(x))
    out.store(grad[0] * layer.gradients(lambda leaf: layer("gelu", leaf, tanh), [x], ones)[0])


class Kernel(NamedTuple):
    run: Callable[[Call], None]
    dtypes: Sequence[str] = FLOATS  # Of its first input.


KERNELS = {
    "contract": Kernel(contract, NUMBERS),
    **{
        name + end: Kernel(functools.partial(gelu, tanh=name != "gelu"))
        for name in ("gelu", "gelu_tanh")
        for end in ("", "_grad")
    },
}


def launch(call: Call) -> None:
    KERNELS[call.kernel].run(call) if call.kernel in KERNELS else call.run_body()
