"""Models that `transformers` builds from a config, with no weights and no remote code."""

from __future__ import annotations

import inspect
import json
import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from .._core import Graph, Mesh, TensorSpec
from .inputs import first_line

BATCH, SEQ = 8, 1024
_HEADS = ("CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "IMAGE_CLASSIFICATION")
# The dim that a style splits of a weight that is [out, in], and the blocks in which it does.
_STYLES = {
    "colwise": (0, 1),
    "colwise_rep": (0, 1),
    "colwise_gather_output": (0, 1),
    "unit_colwise": (0, 1),
    "packed_colwise": (0, 2),
    "rowwise": (1, 1),
    "rowwise_rep": (1, 1),
    "rowwise_split_input": (1, 1),
    "unit_rowwise": (1, 1),
    "packed_rowwise": (1, 2),
    "embedding_rowwise": (1, 1),
    "embedding_colwise": (0, 1),
}
_WHOLE = (
    "all_reduce",
    "local_params",
    "mla_kv_a_proj",
    "moe_tp_experts",
    "replicate",
    "replicated_with_grad_allreduce",
    "sequence_parallel",
)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key {key!r} is given twice")
        fields[key] = value
    return fields


def _config(name: str) -> Any:
    path = os.path.join(name, "config.json") if os.path.isdir(name) else name
    if not os.path.exists(name) and not name.endswith(".json"):
        try:
            path = transformers.utils.cached_file(name, "config.json")
        except Exception as error:
            raise ValueError(
                f"{name} is no file, folder or model of the Hub: {first_line(error)}"
            ) from None
    try:
        fields = json.loads(Path(path).read_bytes(), object_pairs_hook=_unique)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(kind, str):
        raise ValueError(f"{path} has no model_type, so it is no config of a model")
    if kind not in transformers.CONFIG_MAPPING:
        remote = ", and the model's own code is never run" * ("auto_map" in fields)
        raise ValueError(
            f"{path}: transformers {transformers.__version__} does not know the model_type "
            f"{kind!r}{remote}; upgrade it, or build the model and pass that"
        )
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def _class_of(config: Any) -> Any:
    """That which the config names, or else the first of its type that has a loss."""
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            raise ValueError(f"transformers has no model class {name}")
        return found
    is_encoder = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    heads = ("SEQ_TO_SEQ_CAUSAL_LM",) * config.is_encoder_decoder + ("MASKED_LM",) * is_encoder
    for head in (*heads, *_HEADS):
        if type(config) in (mapping := getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING")):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise ValueError(f"the config of {config.model_type} names no class; add its architectures")


def build(name: str, dtype: Any) -> Any:
    """On the meta device, in training mode."""
    config = _config(name)
    kind = _class_of(config)
    if dtype is not None:
        dtype = getattr(torch, TensorSpec([], Mesh([1]), dtype=dtype).dtype)
    try:
        with torch.device("meta"):
            return kind._from_config(config, dtype=dtype or config.dtype or torch.float32).train()
    except Exception as error:
        raise ValueError(f"{name}: {kind.__name__} cannot be built: {first_line(error)}") from error


def example_inputs(model: Any, batch: int | None, seq: int | None) -> dict[str, Any]:
    """With labels, if the model has a loss."""
    config, kind = model.config.get_text_config(), type(model).__name__
    batch = BATCH if batch is None else batch
    if seq is None:
        seq = min(SEQ, getattr(config, "max_position_embeddings", None) or SEQ)
    if min(batch, seq) < 1:
        raise ValueError(f"batch and seq must be positive, not {batch} and {seq}")
    if model.main_input_name == "input_ids":
        inputs = {"input_ids": torch.empty(batch, seq, dtype=torch.int64, device="meta")}
    elif model.main_input_name == "pixel_values" and isinstance(
        getattr(config, "image_size", None), int
    ):
        shape = (batch, config.num_channels, config.image_size, config.image_size)
        inputs = {"pixel_values": torch.empty(shape, dtype=model.dtype, device="meta")}
    else:
        raise ValueError(f"{kind} takes {model.main_input_name}; give example inputs in Python")
    if "labels" in inspect.signature(model.forward).parameters:
        is_one = kind.endswith(("SequenceClassification", "ImageClassification"))
        sizes = (batch,) if is_one else inputs[model.main_input_name].shape[:2]
        inputs["labels"] = torch.empty(sizes, dtype=torch.int64, device="meta")
    return inputs


def without_cache(model: Any, inputs: Any) -> Any:
    """A cache is no tensor, and training has no use for one."""
    parameters = inspect.signature(model.forward).parameters
    named = inputs if hasattr(inputs, "keys") else dict(zip(parameters, inputs, strict=False))
    # Some hand it on to their base model among the other keywords.
    hands_on = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    inner = inspect.signature(model.base_model.forward).parameters if hands_on else {}
    if "use_cache" not in parameters and "use_cache" not in inner:
        return named
    return {**named, "use_cache": named.get("use_cache", False)}


def with_tp_plan(graph: Graph, model: Any, mesh: Mesh, data: list[str]) -> Graph:
    """The axis tp, or else the last, splits the weights. The others split the batch."""
    plan = getattr(model, "tp_plan", None)
    if not plan:
        raise ValueError(f"{type(model).__name__} has no tp_plan; give layouts by patterns")
    axes = range(len(mesh.shape))
    tp = mesh.names.index("tp") if mesh.names and "tp" in mesh.names else axes[-1]
    layouts = {name: ["R" if a == tp else "S(0)" for a in axes] for name in data}
    for name, weight in model.named_parameters(remove_duplicate=False):
        owner = name.rpartition(".")[0]
        styles = [plan[key] for own in (name, owner) for key in plan if fnmatchcase(own, key)]
        placement = "R"
        if styles and styles[0] in _STYLES:
            dim, blocks = _STYLES[styles[0]]
            if isinstance(model.get_submodule(owner), torch.nn.Embedding):
                dim = 1 - dim
            if weight.ndim > 1 or dim == 0:
                placement = f"S({max(weight.ndim - 2, 0) + dim},split_factor={blocks})"
        elif styles and styles[0] not in _WHOLE:
            raise ValueError(
                f"the tp_plan has the style {styles[0]!r} for {name}; give layouts by patterns"
            )
        # A tied weight goes by its first name, and is split if either use is.
        first = (
            next(n for n, x in model.named_parameters() if x is weight)
            if name not in graph
            else name
        )
        if first == name or placement != "R":
            layouts[first] = [placement if a == tp else "R" for a in axes]
    stationary = {a: "weights" if a == tp else "activations" for a in axes}
    return graph.on(mesh, layouts, stationary=stationary)
