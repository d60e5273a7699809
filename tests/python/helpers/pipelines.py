"""A small language model for pipelines, with a tied table, dropout and ignored labels."""

import numpy as np

import shardwise as sw

BATCH, SEQ, WIDTH, WORDS = 8, 5, 6, 11


def language_model(mesh=None, layers=4, batch=BATCH, dtype="float32", loss="cross_entropy"):
    g = sw.Graph(mesh)
    ids, labels = (g.input(name, [batch, SEQ], dtype="int64") for name in ("ids", "labels"))
    table = g.weight("embed.weight", [WORDS, WIDTH], dtype=dtype)
    turns = g.buffer("turns", [SEQ, WIDTH], dtype=dtype)
    x = g.call("embedding", [ids, table], name="embed")
    for name in (f"layers.{i}" for i in range(layers)):
        up = g.weight(f"{name}.up.weight", [WIDTH, 2 * WIDTH], dtype=dtype)
        down = g.weight(f"{name}.down.weight", [2 * WIDTH, WIDTH], dtype=dtype)
        wide = g.call("matmul", [x, up], name=f"{name}.up")
        wide = g.call("dropout", [g.call("gelu", [wide], name=f"{name}.act")], name=f"{name}.drop")
        narrow = g.call("matmul", [wide, down], name=f"{name}.down")
        narrow = g.call("multiply", [narrow, turns], name=f"{name}.turned")
        x = g.call("add", [x, narrow], name=f"{name}.sum")
    logits = g.call("matmul", [x, table], {"trans_y": True}, name="head")
    g.output(g.call(loss, [logits, labels], name="loss"))
    return g


def arrays_for(plan):
    """The first samples have few labels that count, so a mean of means would show."""
    rng = np.random.default_rng(0)
    arrays = {
        name: rng.integers(WORDS, size=spec.shape)
        if spec.dtype == "int64"
        else rng.normal(0, 0.5, spec.shape).astype(spec.dtype)
        for name, spec in sorted(plan.given.items())
    }
    arrays["labels"][:3, 1:] = -100
    arrays["loss.grad"] = np.ones_like(arrays["loss.grad"])
    return arrays


def in_two_stages(graph, first, second, **options):
    """The table and two layers on the first mesh, and the others on the second."""
    layouts = {"ids": "S(0)", "embed.weight": "R", "layers.[01].*": "R"}
    layouts["layers.[23].*"] = (second, "S(0)")
    return sw.propagate(graph.on(first, layouts), backward=True, **options)


def unpipelined(graph, arrays):
    plan = sw.propagate(graph.on(sw.Mesh([1])), backward=True)
    return dict(sw.run(plan, arrays).outputs.items())
