"""Small models, ways to shard them, and their framework's own results."""

import numpy as np

import shardwise as sw
from shardwise._documents import content, to_document

MESHES = [sw.Mesh({"dp": 2, "tp": 2}), sw.Mesh({"dp": 2, "tp": 3})]
SCHEMES = ["data", "tensor", "fully sharded"]
BATCH, SEQ, VOCABULARY = 6, 7, 50


def tokens(rng):
    """Ids, a mask that pads most rows, and labels of which some are ignored."""
    ids = rng.integers(1, VOCABULARY, size=(BATCH, SEQ))
    mask = np.arange(SEQ) < rng.integers(2, SEQ + 1, size=(BATCH, 1))
    labels = np.where(mask & (rng.random(ids.shape) < 0.8), ids, -100)
    return ids, mask.astype("int64"), labels


def sharded(graph, mesh, scheme, data, weights, split):
    """`split` maps patterns to the dim that tensor parallelism cuts."""
    if scheme == "tensor":
        layouts = dict.fromkeys(data, "S(0),R") | dict.fromkeys(weights, "R,R")
        layouts |= {pattern: f"R,{placement}" for pattern, placement in split.items()}
        return graph.on(mesh, layouts, stationary={"dp": "activations", "tp": "weights"})
    layouts = dict.fromkeys(data, "S(0),S(0)")
    layouts |= dict.fromkeys(weights, "R,R" if scheme == "data" else "S(0),S(0)")
    return graph.on(
        mesh, layouts, regather=True, stationary={"dp": "activations", "tp": "activations"}
    )


def run(plan, arrays):
    """Each output's gradient is 1."""
    seeds = {n: np.ones(s.shape, s.dtype) for n, s in plan.given.items() if n.endswith(".grad")}
    result = sw.run(plan, {n: (arrays | seeds)[n] for n in plan.given.names})
    assert result.comm_bytes == plan.comm_bytes or plan.comm_bytes < plan.worst_bytes
    assert result.comm_bytes <= plan.worst_bytes
    return dict(result.outputs.items())


def assert_match(ours, theirs, tolerance=2e-5):
    """To within float32's rounding of each tensor's largest element."""
    assert ours.keys() == theirs.keys()
    floor = 1e-3 * max(np.abs(array * 1.0).max(initial=0) for array in theirs.values())
    for name, array in theirs.items():
        scale = max(np.abs(array * 1.0).max(initial=0), floor)
        np.testing.assert_allclose(
            ours[name], array, 0, tolerance * scale, err_msg=name, strict=True
        )


def ops_of(graph):
    """The nodes of its file."""
    return content(to_document(graph))["nodes"]


def torch_arrays(model, inputs):
    named = [*model.named_parameters(), *model.named_buffers(), *inputs.items()]
    return {name: x.detach().numpy().copy() for name, x in named}


def torch_step(model, inputs):
    """The loss and the gradients, by the names that a plan has for them."""
    model.zero_grad()
    loss = model(**inputs)["loss"]
    loss.backward()
    grads = {f"{n}.grad": x.grad.numpy() for n, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss.detach().numpy(), **grads}
