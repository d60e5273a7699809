"""Activations, dropout, norms and the kernels on a vocabulary, by the framework's own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .._frameworks.call import Call, Operand
from .._frameworks.layer import FLOATS, HALVES, Tensor, accumulator
from .device import KERNELS, OPS, TrainingDevice, by_name, is_empty, places, serves


def _flat(call: Call) -> list[Tensor] | None:
    """Its inputs, if they lie just as its output does."""
    out = call.output
    alike = all(
        (x.labels, x.shape, x.dtype) == (out.labels, out.shape, out.dtype) for x in call.present
    )
    return [x.shard.tensor for x in call.present] if alike else None


@serves(KERNELS, "silu silu_grad gelu gelu_grad gelu_tanh gelu_tanh_grad swiglu swiglu_grad")
def _activation(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    (call,), inputs = calls, _flat(calls[0])
    name, own = call.kernel.replace("swiglu", "silu"), device.framework.activations
    if inputs is None or name not in own:
        return False

    def gated(x: Tensor, y: Tensor, *grad: Tensor) -> list[Tensor]:
        out = own[name](x, *grad)
        out *= y
        return [out]

    return device.apply(
        gated if name != call.kernel else lambda *x: [own[name](*x)], inputs, [call.output]
    )


@serves(KERNELS, "dropout")
def _dropout(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    (call,), layer = calls, device.layer
    if not device.draws_alike or call.attrs["axis"] is not None:
        return False
    x = call.present[0].shard
    with device.framework.seeded(device.seed_of(call)):
        kept = device.framework.uniform(x.size) >= call.attrs["p"]
    call.output.store(layer.where(kept, x.tensor * call.constants[0], 0))
    return True


def _ids(device: TrainingDevice, operand: Operand) -> Tensor:
    return device.layer.cast(operand.shard.tensor, "int64")


@serves(KERNELS, "lookup")
def _lookup(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    (table, ids), own = calls[0].present, device.framework
    if table.dtype not in FLOATS:
        return False
    inputs = [table.tensor, _ids(device, ids)]
    if table.shape[0] == table.whole[0]:
        return device.apply(lambda *x: [own.rows(*x)], inputs, [calls[0].output])

    def look_up(table: Tensor, ids: Tensor, places: Tensor, zero: Tensor) -> list[Tensor]:
        rows = own.rows(places, ids)
        found = own.rows(table, rows.clip(min=0))
        return [own.layer._where((rows >= 0).reshape([-1, 1]), found, zero)]

    inputs += [
        device.layer.constant(places(table, 0), "int64"),
        device.layer.number(0, table.dtype, 2),
    ]
    return device.apply(look_up, inputs, [calls[0].output])


@serves(KERNELS, "lookup_grad")
def _lookup_grad(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    (call,), own, layer = calls, device.framework, device.layer
    (grad, ids), (rows, width) = call.present, call.output.shape
    table = places(call.output, 0)
    table[np.arange(len(table)) == call.constants[0]] = -1
    table[table < 0] = rows  # A spare row takes what is not this rank's.

    def add_up(total: Tensor, grad: Tensor, ids: Tensor, table: Tensor) -> list[Tensor]:
        return [own.add_rows(total, own.rows(table, ids), grad)[:rows]]

    zeros = layer.full([rows + 1, width], 0, accumulator(grad.dtype)).contiguous()
    terms = layer.widen(grad.shard.tensor).reshape([-1, width])
    return device.apply(
        add_up, [zeros, terms, _ids(device, ids), layer.constant(table, "int64")], [call.output]
    )


@serves(KERNELS, "target_weight nll nll_grad")
def _loss(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    """Without weights for the classes, and without smoothing."""
    (call,), own, layer, named = calls, device.framework, device.layer, by_name(calls)
    (ignored, smoothing, _), out = call.constants, call.output
    if "weight" in named or smoothing:
        return False
    labels = _ids(device, named["labels"])
    counted = layer("not_equal", labels, layer.number(int(ignored), "int64", 1))

    def store(values: Tensor) -> bool:
        out.store(values if out.shape else layer.reduce("sum", values, [0]))
        return True

    if call.kernel == "target_weight":
        return store(layer.cast(counted, out.dtype))
    logits = named["logits"]
    classes = logits.shape[-1]
    starts = layer.constant(np.arange(0, logits.shard.size, classes), "int64")
    table = layer.constant(places(logits, -1), "int64")
    (columns,) = device.call(
        lambda *x: [own.rows(*x)],
        [table, layer.where(counted, labels, 0)],
        [("int64", labels.shape[0])],
    )
    zero = layer.number(0, "int64", 1)
    is_here = layer("bitwise_and", counted, layer("less_equal", zero, columns))
    targets = starts + layer("maximum", columns, zero)
    top, total = named["max"].shard.tensor, named["sum_exp"].shard.tensor
    if call.kernel == "nll":
        picked = layer.widen(layer("index_select", logits.shard.tensor, targets))
        return store(layer.where(is_here, top - picked + layer("log", total), 0))
    scale = layer.widen(named["loss_grad"].shard.tensor)
    if "total_weight" in named:
        scale = scale / named["total_weight"].shard.tensor
    scale = layer.where(counted, scale, 0)
    shifted = layer.widen(logits.shard.tensor.reshape([-1, classes])) - top.reshape([-1, 1])
    grad = layer("exp", shifted) * (scale / total).reshape([-1, 1])
    taken = layer.where(is_here, scale, 0)
    return device.apply(
        lambda grad, targets, taken: [own.add_rows(grad, targets, -taken)],
        [grad.reshape([-1]), targets, taken],
        [out],
    )


def _norm_operands(calls: Sequence[Call], *needed: str) -> dict[str, Operand] | None:
    """If its rows are whole here, and it has those operands in the dtype of x."""
    named = by_name(calls)
    if is_empty(calls) or not all(name in named for name in ("x", *needed)):
        return None
    x, weight = named["x"], named["weight"]
    same = all(named[name].dtype == x.dtype for name in needed)
    return named if same and weight.shape == weight.whole else None


@serves(OPS, "layer_norm layer_norm_grad")
def _layer_norm(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    own, made = device.framework, [call.output.name for call in calls]
    is_forward = made == ["mean", "variance", "out"]
    named = _norm_operands(calls, "weight", *(["bias"] if is_forward else ["out_grad", "x_grad"]))
    # A half type's statistics may come back rounded.
    if named is None or (named["x"].dtype in HALVES and device.layer.kind == "cpu"):
        return False
    epsilon, weight = calls[0].attrs["epsilon"], named["weight"].shard

    def matrix(name: str) -> Tensor:
        return named[name].shard.tensor.reshape([-1, weight.size])

    if is_forward:
        return device.apply(
            own.layer_norm,
            [matrix("x"), weight.tensor, named["bias"].shard.tensor, epsilon],
            [named[name] for name in ("out", "mean", "variance")],
        )
    if "sum" not in made or "dot" not in made:
        return False
    wanted = {
        i: named[name]
        for i, name in enumerate(("x_grad", "weight_grad", "bias_grad"))
        if name in made
    }
    statistics = [named[name].shard.tensor for name in ("mean", "variance")]
    return device.apply(
        lambda *x: [grad for i, grad in enumerate(own.layer_norm_grad(*x)) if i in wanted],
        [matrix("x"), weight.tensor, *statistics, matrix("out_grad"), epsilon],
        list(wanted.values()),
    )


@serves(OPS, "rms_norm rms_norm_grad")
def _rms_norm(device: TrainingDevice, calls: Sequence[Call]) -> bool:
    own, made = device.framework, [call.output.name for call in calls]
    named = _norm_operands(calls, "weight")
    if (
        named is None
        or not own.fuses_rms_norm(named["x"].dtype)
        or {"norm_bias", "residual_out_grad"} & {*named}
    ):
        return False
    weight, epsilon = named["weight"].shard, calls[0].attrs["epsilon"]
    inputs = [named["x"].shard.tensor.reshape([-1, weight.size]), weight.tensor]

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return own.layer.rms_norm(x, weight, epsilon, True)

    if made == ["squares", "inv_var", "out"]:
        for call in calls[:2]:  # They are dropped unless something reads them.
            call.run_body()
        return device.apply(lambda *x: [norm(*x)], inputs, [named["out"]])
    return made == ["dot", "x_grad", "weight_grad"] and device.apply(
        lambda x, weight, grad: own.gradients(norm, [x, weight], grad),
        [*inputs, named["out_grad"].shard.tensor.reshape([-1, weight.size])],
        [named["x_grad"], named["weight_grad"]],
    )
