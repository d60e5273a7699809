"""Seeded random graphs, each built twice: as a `Graph`, and as PyTorch tensors in float64."""

import random
from dataclasses import dataclass

import numpy as np
import torch

import shardwise as sw
from graph_rows import LARGEST, RESULTS, ROWS, Unfit, require
from layouts import interleaved, is_interleaved, random_layout
from torch_peers import call_in_float64

MESHES = [[2], [3], [4], [1, 2], [2, 2], [2, 3], [3, 2], [3, 3], [2, 2, 2], [2, 1, 3]]
SIZES = [1, 2, 3, 4, 4, 5, 6, 7]
REDUCTIONS = {
    "float64": ["sum", "sum", "avg", "max", "min", "prod"],
    "int64": ["sum", "max", "min", "prod"],
    "bool": ["any", "all"],
}
MOST_ELEMENTS = 600
FIVE_DIMS = ("unsqueeze", "conv3d")


@dataclass(eq=False)
class Tensor:
    value: torch.Tensor
    name: str | None = None  # An input gets one when an op first reads it.

    @property
    def shape(self):
        return list(self.value.shape)

    @property
    def kind(self):
        return str(self.value.dtype).removeprefix("torch.")


class RandomGraph:
    """A seed gives the same graph in every dtype. It prints as the code that builds it."""

    def __init__(self, seed, dtype="float64"):
        self.seed, self.dtype = seed, dtype
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.graph = sw.Graph(sw.Mesh(self.rng.choice(MESHES)))
        self.script, self.inputs, self.unread, self.pool = [], [], [], []
        self.features = set()  # The ops and the kinds of annotation that it has.
        self.options = {"backward": True, "regather": self.chance(0.5), "cost": None}
        if self.chance(0.3):
            axes = len(self.graph.mesh.shape)
            speeds = self.rng.choices([0, 1e-6], k=axes), self.rng.choices([1e8, 1e10], k=axes)
            self.options["cost"] = sw.CostModel(*speeds)
        self.features |= {name for name, value in self.options.items() if value}
        length = self.rng.randint(4, 10)
        while len(self.pool) < length or not any(t.value.requires_grad for t in self.unread):
            self.grow()
        self.outputs = [t for t in self.pool if t not in self.unread and self.chance(0.1)]
        self.outputs += self.unread
        self.do("output", *(t.name for t in self.outputs))

    def __str__(self):
        lines = [f"# RandomGraph({self.seed}, {self.dtype!r})"]
        lines.append(f"g = Graph(Mesh({list(self.graph.mesh.shape)}))")
        for method, args, named in self.script:
            words = [*map(repr, args), *(f"{key}={value!r}" for key, value in named.items())]
            lines.append(f"g.{method}({', '.join(words)})")
        return "\n".join([*lines, f"plan = propagate(g, **{self.options})"])

    def plan(self):
        return sw.propagate(self.graph, **self.options)

    def by_torch(self):
        """The arrays that the plan takes, and those that it must give, by name."""
        seeds = {
            t: torch.tensor(self.numbers.normal(size=t.shape))
            for t in self.outputs
            if t.value.requires_grad
        }
        weights = [t for t in self.inputs if t.value.requires_grad]
        grads = torch.autograd.grad(
            [t.value for t in seeds], [t.value for t in weights], list(seeds.values())
        )

        def named(tensors, gradients):
            values = {t.name: t.value for t in tensors} | {
                f"{t.name}.grad": g for t, g in gradients
            }
            return {name: value.detach().numpy() for name, value in values.items()}

        return named(self.inputs, seeds.items()), named(
            self.outputs, zip(weights, grads, strict=True)
        )

    # For the rows.

    def chance(self, probability):
        return self.rng.random() < probability

    def size(self):
        return self.rng.choice(SIZES)

    def dim(self, x):
        return self.rng.randrange(-len(x.shape), len(x.shape))

    def fresh(self, shape, kind="float64", fit=lambda x: x, grad=True):
        """A new input, whose normal values go through `fit`."""
        value = fit(torch.tensor(self.numbers.normal(size=shape)))
        if kind != "float64":
            return Tensor(value > 0 if kind == "bool" else (2 * value).long())
        return Tensor(value.requires_grad_(grad and self.chance(0.85)))

    def indices(self, shape, count):
        return Tensor(torch.tensor(self.numbers.integers(count, size=shape)))

    def pick(self, kind="float64", dims=(0, 1, 2, 3, 4)):
        """Mostly a recent tensor of that kind and of so many dims, and otherwise a new input."""
        found = [t for t in self.pool if t.kind == kind and len(t.shape) in dims]
        if found and self.chance(0.95):
            return found[-1] if self.chance(0.6) else self.rng.choice(found)
        return self.fresh([self.size() for _ in range(self.rng.choice(dims))], kind)

    def number(self, dims=(0, 1, 2, 3, 4)):
        return self.pick("int64" if self.chance(0.15) else "float64", dims)

    def shaped(self, shape, kind="float64"):
        found = [t for t in [*self.inputs, *self.pool] if (t.kind, t.shape) == (kind, shape)]
        return self.rng.choice(found) if found and self.chance(0.6) else self.fresh(shape, kind)

    def beside(self, x, kind=None):
        """A tensor that broadcasts to `x`."""
        shape = x.shape
        if self.chance(0.5):
            shape = [1 if self.chance(0.3) else n for n in shape[self.rng.randrange(3) :]]
        return self.shaped(shape, kind or x.kind)

    def maybe(self, shape):
        return self.shaped(shape) if self.chance(0.6) else None

    def call(self, op, inputs, attrs):
        """Adds a node, and returns those of its results that are no statistics."""
        values = call_in_float64(op, [t and t.value for t in inputs], attrs)
        places = RESULTS.get(op, range(len(values)))
        places = [i for i in places if values[i] is not None]
        for i in places:
            require(values[i].numel() <= MOST_ELEMENTS and values[i].ndim <= 4 + (op in FIVE_DIMS))
            require(values[i].detach().double().abs().max() <= LARGEST)
            if values[0].requires_grad and values[i].is_floating_point():
                values[i].requires_grad_()  # A plan takes gradients for all of a node's results.
        names = [t and self.read(t, values[0]) for t in inputs]
        made = self.do("call", op, names, attrs, name=self.new_name())
        made = [made] if isinstance(made, sw.GraphTensor) else made
        self.features.add(op)
        return [self.made(Tensor(values[i], made[i].name)) for i in places]

    # Building.

    def grow(self):
        if self.pool and self.chance(0.08):
            x = self.rng.choice(self.pool)
            name = self.new_name()
            self.do("reshard", self.read(x, x.value), self.layout(x, "reshard"), name=name)
            self.pool.append(self.made(Tensor(x.value.clone(), name), annotate=False))
            return
        op = self.rng.choice(list(ROWS))
        for _ in range(3):
            try:
                self.pool += self.call(op, *ROWS[op](self))
                return
            except Unfit:
                continue

    def do(self, method, *args, **named):
        self.script.append((method, args, named))
        return getattr(self.graph, method)(*args, **named)

    def new_name(self):
        return f"t{len(self.script)}"

    def layout(self, x, role):
        spec = random_layout(
            self.rng, sw.TensorSpec(x.shape, self.graph.mesh), REDUCTIONS.get(x.kind, ["sum"])
        )
        if self.chance(0.4):
            spec = interleaved(self.rng, spec)
        if is_interleaved(spec):
            self.features.add(f"{role} {'sections' if spec.sections else 'split_factor'}")
        if spec.partial:
            self.features.add(f"{role} {spec.reduce}")
        if spec.local_shape(0) != spec.local_shape(spec.mesh.size - 1):
            self.features.add(f"{role} uneven")
        return ",".join(spec.placements)

    def read(self, x, result):
        """The name of `x`. Whatever has a gradient stays an output until a reader gives it one."""
        if x.name is None:
            x.name = self.new_name()
            layout = self.layout(x, "input") if self.chance(0.85) else None
            dtype = self.dtype if x.kind == "float64" else x.kind
            grad = x.value.requires_grad and result.requires_grad
            x.value.requires_grad_(grad)
            self.do("input", x.name, x.shape, layout, dtype=dtype, grad=grad)
            self.inputs.append(self.annotate_gradient(x))
        if x in self.unread and (result.requires_grad or not x.value.requires_grad):
            self.unread.remove(x)
        return x.name

    def made(self, x, annotate=True):
        if annotate and self.chance(0.35):
            self.do("annotate", x.name, self.layout(x, "result"))
        self.unread.append(x)
        return self.annotate_gradient(x)

    def annotate_gradient(self, x):
        if x.value.requires_grad and self.chance(0.15):
            self.do("annotate", f"{x.name}.grad", self.layout(x, "gradient"))
        return x
