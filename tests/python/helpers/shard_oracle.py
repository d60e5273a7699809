"""Judges a claim on one mesh axis with PyTorch in float64, and with no help from the checker."""

import functools
import re

import numpy as np
import torch

from more_torch_peers import affine
from op_calls import plan_of
from torch_peers import ACTIVATIONS, call_in_float64

REDUCE = {
    "P(sum)": np.sum,
    "P(avg)": np.mean,
    "P(max)": np.max,
    "P(min)": np.min,
    "P(prod)": np.prod,
    "P(any)": np.any,
    "P(all)": np.all,
}


def uneven(rng, shape):
    """Scale and offset grow along every dim, so no two shards are alike."""
    ramp = sum(np.ix_(*(np.linspace(0, 1, n) for n in shape)), np.zeros(shape))
    return (0.2 + ramp) * rng.normal(size=shape) + ramp - 0.5


def one_in_all(rng, shape):
    return (np.arange(np.prod(shape)) == rng.integers(np.prod(shape))).reshape(shape) * 1.0


DRAWS = [
    uneven,
    lambda rng, shape: rng.integers(-2, 3, shape) * 1.0,  # Ties and zeros.
    lambda rng, shape: rng.choice([-1, 1], shape) * rng.normal(1, 0.02, shape),  # Long products.
    one_in_all,
    lambda rng, shape: 1 - one_in_all(rng, shape),
]
NEVER_NEGATIVE = {
    *((op, "x") for op in ["log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "acosh"]),
    ("check_finite_and_unscale", "scale"),
    ("cross_entropy", "weight"),
}


def shards_of(rng, whole, placement, ranks):
    if placement == "R":
        return [whole] * ranks
    if placement.startswith("S"):
        dim, *sizes = map(int, re.findall(r"\d+", placement))
        blocks = np.split(
            whole,
            np.cumsum(sizes[:-1], dtype=int) if "sections" in placement else sum(sizes) or 1,
            dim,
        )
        chunks = [
            np.split(block, [-(-block.shape[dim] // ranks) * rank for rank in range(1, ranks)], dim)
            for block in blocks
        ]
        return [np.concatenate(pieces, dim) for pieces in zip(*chunks, strict=True)]
    noise = rng.normal(size=(ranks, *whole.shape))
    gaps = noise.max(0) - noise  # Zero for one rank, which differs from element to element.
    shares = {
        "P(sum)": lambda: whole / ranks + noise - noise.mean(0),
        "P(avg)": lambda: whole + noise - noise.mean(0),
        "P(max)": lambda: whole - gaps,
        "P(min)": lambda: whole + gaps,
        "P(prod)": lambda: np.where(gaps == 0, whole / noise.prod(0), 1) * noise,
        "P(any)": lambda: whole & (gaps == 0),
        "P(all)": lambda: whole | (gaps != 0),
    }
    return [np.asarray(share) for share in shares[placement]()]


def agrees(shards, placement, whole):
    """Whether the shards stand for `whole`, wherever both are finite."""
    wanted = shards_of(None, whole, "R" if placement in REDUCE else placement, len(shards))
    if [shard.shape for shard in shards] != [each.shape for each in wanted]:
        return False
    if placement in REDUCE:
        shards, wanted = [REDUCE[placement](shards, axis=0)], [whole]
    got, want = (np.concatenate([a.ravel() for a in side]) * 1.0 for side in (shards, wanted))
    finite = np.isfinite(got) & np.isfinite(want)
    return not (finite & (abs(got - want) > 1e-6 * (1 + abs(want)))).any()


def pull_back(function, inputs, out_grads):
    """The gradients of the float inputs."""
    inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    floats = [t for t in inputs if t.requires_grad]
    return torch.autograd.grad(function(*inputs), floats, out_grads, allow_unused=True)


def norm_grads(normed, inv, weight, grad, centred):
    scaled = grad if weight is None else grad * weight
    scaled_mean = scaled.mean(-1, keepdim=True) if centred else 0
    x_grad = inv * (scaled - scaled_mean - normed * (scaled * normed).mean(-1, keepdim=True))
    return x_grad, (grad * normed).sum(0), grad.sum(0)


def layer_norm_grad(x, weight, mean, variance, out_grad):
    inv = (variance[:, None] + 1e-5).rsqrt()
    return norm_grads((x - mean[:, None]) * inv, inv, weight, out_grad, centred=True)


def rms_norm_grad(x, inv_var, out_grad, weight=None):
    grads = norm_grads(x * inv_var[:, None], inv_var[:, None], weight, out_grad, centred=False)
    return *grads, grads[0].sum(0)


def fused_gemm_epilogue_grad(x, y, out_grad, reserve_space=None, activation="none"):
    if reserve_space is not None:
        (out_grad,) = pull_back(ACTIVATIONS[activation], [reserve_space], out_grad)
    return out_grad @ y.T, x.T @ out_grad, out_grad.sum(0)


def cross_entropy_grad(
    logits, labels, max, sum_exp, loss_grad, weight=1, total_weight=1, label_smoothing=0, **_
):
    classes = logits.shape[1]
    hot = torch.nn.functional.one_hot(labels.clamp(min=0), classes).double()
    shares = ((1 - label_smoothing) * hot + label_smoothing / classes) * weight
    chances = (logits - max[:, None]).exp() / sum_exp[:, None]
    scale = (labels >= 0) * loss_grad / total_weight
    return (scale[:, None] * (shares.sum(1, keepdim=True) * chances - shares),)


def channel_norm_grad(over_batch):
    def grads(x, mean, variance, out_grad, weight=None, num_groups=None, **_):
        if num_groups and mean.shape[1] != num_groups:
            raise IndexError("num_groups is an attribute")

        def rows(t):
            return (t.transpose(0, 1) if over_batch else t).reshape(mean.numel(), -1)

        def back(t):
            return (
                t.reshape(x.transpose(0, 1).shape).transpose(0, 1) if over_batch else t.view_as(x)
            )

        inv = (variance.reshape(-1, 1) + 1e-5).rsqrt()
        normed = (rows(x) - mean.reshape(-1, 1)) * inv
        scaled = rows(affine(out_grad, weight, None))
        others = [0, *range(2, x.ndim)]
        x_grad = back(norm_grads(normed, inv, None, scaled, centred=True)[0])
        return x_grad, (out_grad * back(normed)).sum(others), out_grad.sum(others)

    return grads


def length_grad(x, out, out_grad, **_):
    return ((out_grad / out).where(out != 0, 0)[:, None] * x,)


def multi_label_grad(logits, label, smooth_weight, max, sum_exp, loss_grad):
    shares = torch.zeros_like(logits).scatter_add(1, label, smooth_weight * loss_grad)
    return (shares.sum(1, True) * (logits - max[:, None]).exp() / sum_exp[:, None] - shares,)


# The gradients that read what the forward op saved, which autograd cannot be handed.
FROM_SAVED = {
    "softmax_grad": lambda out, out_grad: (out * (out_grad - (out * out_grad).sum(1, True)),),
    "log_softmax_grad": lambda out, out_grad: (out_grad - out.exp() * out_grad.sum(1, True),),
    "layer_norm_grad": layer_norm_grad,
    "rms_norm_grad": rms_norm_grad,
    "fused_gemm_epilogue_grad": fused_gemm_epilogue_grad,
    "cross_entropy_grad": cross_entropy_grad,
    "c_softmax_with_multi_label_cross_entropy_grad": multi_label_grad,
    "batch_norm_grad": channel_norm_grad(over_batch=True),
    "group_norm_grad": channel_norm_grad(over_batch=False),
    "instance_norm_grad": channel_norm_grad(over_batch=False),
    "frobenius_norm_grad": length_grad,
    "p_norm_grad": length_grad,
    "logsumexp_grad": lambda x, out, out_grad, **_: (out_grad[:, None] * (x - out[:, None]).exp(),),
}


def present(operands):
    return {name: spec for name, spec in operands.items() if spec is not None}


class Oracle:
    """For one of the calls of `op_calls`. Its plans supply only names and shapes."""

    def __init__(self, op, inputs, attrs):
        plan = plan_of(op, inputs, attrs)
        self.op, self.attrs = op, attrs
        self.forward = plan_of(op.removesuffix("_grad"), inputs, attrs)
        self.inputs, self.outputs = present(plan.given), present(plan.outputs)
        self.ranks = plan.mesh.size
        self.rng = np.random.default_rng(0)
        self.trial = functools.cache(self.draw_trial)
        self.wrong_outputs = functools.cache(self.refute)

    def draw_trial(self, draw):
        """Whole inputs, of which the saved ones are the forward op's results, and the outputs."""
        specs = present(self.forward.given)
        known = {name: np.asarray(draw(self.rng, spec.shape)) for name, spec in specs.items()}
        for name, spec in specs.items():
            if spec.dtype == "bool":
                known[name] = known[name] > 0
            elif (self.forward.op, name) in NEVER_NEGATIVE:
                known[name] = abs(known[name])
            elif name == "ids":
                stack = specs.get("table") or specs["down"]
                known[name] = self.rng.integers(stack.shape[0], size=spec.shape)
            elif name == "boxes_num":
                known[name] = np.array(specs["boxes"].shape[:1])
            elif name in ("label", "startend_row_indices") and spec.dtype.startswith("int"):
                known[name] = self.rng.integers(
                    next(iter(specs.values())).shape[1], size=spec.shape
                )
            elif spec.dtype == "int32":  # A count of steps.
                known[name] = self.rng.integers(2, size=spec.shape)
            elif spec.dtype == "int64" and name != "labels":
                limit = self.attrs.get("num_classes") or next(iter(specs.values())).shape[0]
                known[name] = self.rng.integers(limit, size=spec.shape)
            elif name == "labels":
                known[name] = self.rng.integers(specs["logits"].shape[1], size=spec.shape)
                known[name][: spec.shape[0] // 3] = -100
        results = call_in_float64(self.forward.op, map(torch.tensor, known.values()), self.attrs)
        made = present(dict(zip(self.forward.outputs.names, results, strict=True)))
        known |= {name: result.numpy() for name, result in made.items()}
        if "residual_out" in known and self.op != self.forward.op:
            known["x"] = known["residual_out"]
        inputs = [
            known[name] if name in known else self.rng.normal(size=spec.shape)
            for name, spec in self.inputs.items()
        ]
        return inputs, self.compute(inputs, [spec.shape for spec in self.outputs.values()])

    def compute(self, arrays, shapes):
        """The plain op on whole tensors or on shards. A shape attribute follows `shapes`."""
        given = {name: torch.tensor(a) for name, a in zip(self.inputs, arrays, strict=True)}
        grads = [
            tensor for name, tensor in given.items() if name.startswith(("out_grad", "y_grad"))
        ]
        attrs = self.attrs
        if self.op == "expand_as_grad":
            return [grads[0].sum_to_size(shapes[0]).numpy()]
        if "shape" in attrs:
            attrs = {"shape": grads[0].shape if grads else shapes[0]}
        if isinstance(attrs.get("num_or_sections"), list):
            pieces = [grad.shape for grad in grads] or shapes
            attrs = attrs | {"num_or_sections": [piece[attrs["axis"]] for piece in pieces]}
        if self.forward.op == "reshape":  # A size of 0 here is an empty shard's, and copies no dim.
            results = [next(iter(given.values())).reshape(shapes[0])]
        elif self.op == self.forward.op:
            results = call_in_float64(self.op, given.values(), attrs)
        elif self.op in ("topk_grad", "cummax_grad", "cummin_grad"):
            if grads[0].shape[-1] != attrs.get("k", shapes[0][-1]):
                raise IndexError("its length is an attribute")
            results = [torch.zeros(shapes[0]).double().scatter_add(-1, given["indices"], *grads)]
        elif self.op == "moe_gate_dispatch_grad":
            ids = given["expert_id"].long()
            x, logits = (torch.zeros(shape).double() for shape in shapes)
            logits = logits.scatter(
                1, ids, torch.arange(ids.shape[1], 0, -1.0).double().expand_as(ids)
            )
            grads.append(given["combine_weights_grad"])
            results = pull_back(
                lambda *x: call_in_float64(self.forward.op, x, attrs)[:2], [x, logits], grads
            )
        elif self.op in FROM_SAVED:
            results = FROM_SAVED[self.op](**given, **attrs)
        else:
            # The gradient does not depend on the values of an input that it does not read.
            floats = [n for n, spec in present(self.forward.given).items() if "float" in spec.dtype]
            floats = floats[: len(shapes)]
            blanks = {n: torch.zeros(s).double() for n, s in zip(floats, shapes, strict=True)}
            inputs = [(blanks | given)[name] for name in present(self.forward.given)]
            results = pull_back(
                lambda *x: call_in_float64(self.forward.op, x, attrs), inputs, grads
            )
        return [result.numpy() for result in results if result is not None][: len(shapes)]

    def refute(self, claim):
        """The places of the outputs that the first trial to refute the claim shows to be wrong.

        A claim is a placement for each input, and then for each output.
        """
        given, claimed = claim[: len(self.inputs)], claim[len(self.inputs) :]
        for inputs, outputs in map(self.trial, DRAWS):
            shards = [
                shards_of(self.rng, *pair, self.ranks) for pair in zip(inputs, given, strict=True)
            ]
            parts = [
                shards_of(None, whole, "R" if placement in REDUCE else placement, self.ranks)
                for whole, placement in zip(outputs, claimed, strict=True)
            ]
            try:
                made = [
                    self.compute([each[r] for each in shards], [each[r].shape for each in parts])
                    for r in range(self.ranks)
                ]
            # Such as an id that only another rank has a row for.
            except (IndexError, RuntimeError, ValueError):
                return list(range(len(outputs)))
            with np.errstate(all="ignore"):
                wrong = [
                    i
                    for i, whole in enumerate(outputs)
                    if not agrees([each[i] for each in made], claimed[i], whole)
                ]
            if wrong:
                return wrong
        return []
