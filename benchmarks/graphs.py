"""Graph plans beside JAX: traffic under each scheme, and the time to propagate."""

import dataclasses
import math
import os
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np
from decoder import LLAMA, SCHEMES, Config, Decoder, Scheme
from jax._src.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec
from jaxlib.mlir import ir, passmanager
from measure import figure, parser, row, table

import shardwise as sw

MESH = sw.Mesh({"dp": 2, "tp": 4})
JAX_MESH = jax.sharding.Mesh(np.reshape(jax.devices(), MESH.shape), MESH.names)
BATCH, SEQ = 8, 2048


def sharding(spec: sw.TensorSpec) -> NamedSharding:
    axes = [tuple(JAX_MESH.axis_names[a] for a in dim) or None for dim in spec.dims_mapping]
    return NamedSharding(JAX_MESH, PartitionSpec(*axes))


def jax_loss(weights: Any, ids: Any, labels: Any, config: Config, scheme: Scheme) -> Any:
    """The model of decoder.py, with the same annotations."""

    def place(x: Any, layout: str | None) -> Any:
        if layout is None:
            return x
        spec = sw.TensorSpec.from_placements(x.shape, MESH, layout)
        return jax.lax.with_sharding_constraint(x, sharding(spec))

    def norm(name: str, x: Any) -> Any:
        scale = jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.epsilon)
        return x * scale * weights[f"{name}.weight"]

    def column(name: str, x: Any) -> Any:
        return place(x @ weights[f"{name}.weight"], scheme.wide)

    def rotate(x: Any) -> Any:
        half = config.head_dim // 2
        angles = jnp.arange(SEQ)[:, None, None] * config.theta ** (-jnp.arange(half) / half)
        low, high, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)

    x = place(weights["embedding.weight"][ids], scheme.stream)
    for i in range(config.layers):
        a, m = f"layer{i}.attention", f"layer{i}.mlp"
        h = norm(f"{a}.norm", x)
        q, k, v = (column(f"{a}.{p}", h).reshape(BATCH, SEQ, -1, config.head_dim) for p in "qkv")
        q = rotate(q).reshape(BATCH, SEQ, config.kv_heads, -1, config.head_dim)
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, rotate(k)) / math.sqrt(config.head_dim)
        shares = jax.nn.softmax(jnp.where(jnp.tri(SEQ, dtype=bool), scores, -jnp.inf))
        mixed = jnp.einsum("bhgqk,bkhd->bqhgd", shares, v).reshape(BATCH, SEQ, -1)
        x = place(x + place(mixed, scheme.wide) @ weights[f"{a}.down.weight"], scheme.stream)
        h = norm(f"{m}.norm", x)
        gated = jax.nn.silu(column(f"{m}.gate", h)) * column(f"{m}.up", h)
        x = place(x + place(gated, scheme.wide) @ weights[f"{m}.down.weight"], scheme.stream)
    scores = jax.nn.log_softmax(column("logits", norm("norm", x)))
    return -(scores * jax.nn.one_hot(labels, config.vocabulary)).sum(-1).mean()


def lower(plan: sw.Plan, config: Config, scheme: Scheme) -> Any:
    given = {
        name: jax.ShapeDtypeStruct(s.shape, s.dtype.replace("64", "32"), sharding=sharding(s))
        for name, s in plan.given.items()
    }
    weights = {name: value for name, value in given.items() if name.endswith("weight")}
    step = jax.value_and_grad(lambda *arrays: jax_loss(*arrays, config, scheme))
    placed = (None, {name: value.sharding for name, value in weights.items()})
    return jax.jit(step, out_shardings=placed).lower(weights, given["ids"], given["labels"])


def group_size(groups: str) -> int:
    """XLA lists the groups, gives their count and size, or names the mesh axes that they span."""
    if listed := re.match(r"\{\{([\d,]*)\}", groups):
        return len(listed[1].split(","))
    if counted := re.match(r"\[\d+,(\d+)\]", groups):
        return int(counted[1])
    mesh, spanned = re.match(r"mesh\[(.*?)\].*?\{(.*?)\}", groups).groups()
    sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
    parts = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", spanned)
    return math.prod(int(part or sizes[axis]) for axis, part in parts)


def compiled_bytes(hlo: str) -> float:
    """What a device receives in the program's collectives, each as a ring would do it."""
    kinds = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
    total = 0.0
    for results, kind, rest in re.findall(rf"= (.*?) ({kinds})(?:-start)?\((.*)", hlo):
        size = sum(
            math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8
            for bits, dims in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", results)
        )
        if kind == "collective-permute":
            total += size
            continue
        n = group_size(rest.split("replica_groups=")[1])
        total += size * (n - 1) / {"all-reduce": n / 2, "reduce-scatter": 1}.get(kind, n)
    return total


def model(layers: int, scheme: Scheme) -> tuple[Config, sw.Graph]:
    config = dataclasses.replace(LLAMA, layers=layers)
    return config, Decoder(config, scheme, MESH, "float32").model(BATCH, SEQ)


def only_inputs(scheme: Scheme) -> Scheme:
    return dataclasses.replace(scheme, stream=None, wide=None, stationary=())


def traffic() -> None:
    title = (
        f"A device's figures for 2 layers of Llama-3 8B, {BATCH} x {SEQ} tokens, float32, on 2x4"
    )
    table(
        f"{title}: Shardwise / JAX", "scheme", "held to it", "MB moved", "TFLOPs", "GB with AdamW"
    )
    for name, whole in SCHEMES.items():
        for held, scheme in (("throughout", whole), ("at the inputs", only_inputs(whole))):
            config, graph = model(2, scheme)
            plan = sw.propagate(graph, backward=True)
            compiled = lower(plan, config, scheme).compile()
            sizes = compiled.memory_analysis()
            memory = (
                sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes
            )
            state = sw.estimate(plan, sw.Cluster("h100")).memory["optimizer"]
            pairs = [
                (plan.comm_bytes / 1e6, compiled_bytes(compiled.as_text()) / 1e6),
                (plan.flops / 1e12, compiled.cost_analysis()["flops"] / 1e12),
                ((plan.memory_bytes + state) / 1e9, (memory + state) / 1e9),
            ]
            row(name, held, *(f"{figure(a)} / {figure(b)} = {a / b:.2f}" for a, b in pairs))


def median_ms(work: Callable[[Any], object], prepare: Callable[[], Any], runs: int) -> float:
    times = []
    for _ in range(runs):
        argument = prepare()
        start = time.perf_counter()
        result = work(argument)
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times) * 1e3


def propagation_time(layers: int) -> None:
    scheme = only_inputs(SCHEMES["tensor"])
    config, graph = model(layers, scheme)
    plan = sw.propagate(graph, backward=True)
    text = lower(plan, config, scheme).as_text()
    with mlir.make_ir_context():
        passes = passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)")
        passes.enable_verifier(False)
        shardy = median_ms(lambda m: passes.run(m.operation), lambda: ir.Module.parse(text), 5)
    kernels = sum(step.kind == "kernel" for step in plan.steps)
    print("\nPropagation, forward and backward, with only the inputs annotated")
    print(f"Shardy, {layers} layers, {text.count('= stablehlo.'):,} primitive ops: {shardy:.1f} ms")
    print(f"Shardwise, {layers} layers, {graph!r}, {kernels:,} kernels in the plan")
    for count in (layers, 10 * layers):
        graph = model(count, scheme)[1]
        chosen = median_ms(lambda g: sw.propagate(g, backward=True).outputs, lambda g=graph: g, 15)
        whole = median_ms(lambda g: sw.propagate(g, backward=True).comm_bytes, lambda g=graph: g, 9)
        print(f"  {count} layers: {chosen:.1f} ms, and {whole:.1f} ms with every step and reason")
        if count == layers:
            print(f"  Shardy takes {shardy / chosen:.1f} and {shardy / whole:.1f} times as long")


if __name__ == "__main__":
    quick = parser(__doc__).parse_args().quick
    if not quick:
        traffic()
    propagation_time(1 if quick else 32)
