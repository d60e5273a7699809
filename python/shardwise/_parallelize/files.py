"""Reads a rank's shards of the weights, from safetensors or from a distributed checkpoint."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import numpy_dtype
from .._core import TensorSpec
from .._frameworks.layer import Tensor
from .framework import Framework

if TYPE_CHECKING:
    from .weights import Kept

# The files of transformers have a tensor for each expert, under one of these sets of names.
_EXPERTS = re.compile(r"(.*)\.mlp\.experts\.(gate_up|down)_proj")
_EXPERT_NAMES = {
    "mlp": ("gate_proj", "up_proj", "down_proj"),
    "block_sparse_moe": ("w1", "w3", "w2"),
}


class Source:
    """Tensors by name. `prefix` is that of a base model, which files may lack."""

    def __init__(self, own: Framework, path: str | os.PathLike[str], prefix: str) -> None:
        self.own, self.path, self.prefix = own, Path(path), prefix
        if not self.path.exists():
            raise ValueError(f"weights: there is no {self.path}")
        self.slices: dict[str, Any] = {}
        if files := self._safetensors():
            from safetensors import SafetensorError, safe_open

            numpy_dtype("bfloat16")  # NumPy then knows it by that name.
            for file in files:
                try:
                    opened: Any = safe_open(file, "numpy")
                except (SafetensorError, OSError) as error:
                    raise ValueError(
                        f"weights: {file} cannot be read as safetensors: {error}"
                    ) from None
                self.slices |= {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
            self.shapes = {key: tuple(x.get_shape()) for key, x in self.slices.items()}
        else:
            self.shapes = own.stored_shapes(self.path)

    def _safetensors(self) -> list[Path]:
        if self.path.is_file() and self.path.suffix != ".json":
            return [self.path]
        for index in (
            [self.path] if self.path.is_file() else self.path.glob("*.safetensors.index.json")
        ):
            try:
                names = json.loads(index.read_bytes())["weight_map"].values()
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"weights: {index} is no index of safetensors: {error}") from None
            return [index.parent / name for name in sorted({*names})]
        return sorted(self.path.glob("*.safetensors"))

    def _keys(self, kept: Kept) -> list[list[str]]:
        """One key, or for each expert those that lie one after the other."""
        for name in kept.names:
            moved = name.replace(".mlp.gate.", ".block_sparse_moe.gate.")
            for key in (name, name.removeprefix(f"{self.prefix}."), f"model.{name}", moved):
                if key in self.shapes:
                    return [[key]]
        found = _EXPERTS.fullmatch(kept.names[0])
        if not found or not self.slices:
            return []
        for module, names in _EXPERT_NAMES.items():
            parts = names[2:] if found[2] == "down" else names[:2]
            keys = [
                [f"{found[1]}.{module}.experts.{expert}.{part}.weight" for part in parts]
                for expert in range(kept.holder.spec.shape[0])
            ]
            if all(key in self.shapes for row in keys for key in row):
                return keys
        return []

    def has(self, kept: Kept) -> bool:
        if not (keys := self._keys(kept)):
            return False
        shape, wanted = self.shapes[keys[0][0]], kept.holder.spec.shape
        if len(shape) == len(wanted) - 1 == 2:
            shape = (len(keys), shape[0] * len(keys[0]), shape[1])
        if shape != wanted:
            raise ValueError(
                f"weights: {keys[0][0]} has the shape {list(shape)} in {self.path}, "
                f"but {list(wanted)} in the model"
            )
        return True

    def _box(self, keys: list[list[str]], box: tuple[slice, ...]) -> NDArray[Any]:
        if len(self.shapes[keys[0][0]]) == len(box):
            return np.asarray(self.slices[keys[0][0]][box])
        experts = [
            np.concatenate([self.slices[key][:] for key in row])[box[1:]].copy()
            for row in keys[box[0]]
        ]
        return np.stack(experts)

    def read(self, wanted: list[Kept]) -> Iterator[Tensor]:
        """Each as a distributed tensor, with this rank's box. Every rank calls it."""
        own, loaded = self.own, {}

        def zeros(spec: TensorSpec) -> Tensor:
            return own.distributed(own.zeros(spec.local_shape(own.rank), spec.dtype), spec)

        if not self.slices:
            loaded = {self._keys(kept)[0][0]: zeros(kept.holder.saved) for kept in wanted}
            own.load(self.path, loaded)
        for kept in wanted:
            spec, keys = kept.holder.saved, self._keys(kept)
            if not self.slices:
                yield loaded.pop(keys[0][0])
            elif 0 in spec.local_shape(own.rank):
                yield zeros(spec)
            else:
                array = self._box(keys, spec.local_slices(own.rank)).astype(numpy_dtype(spec.dtype))
                yield own.distributed(own.layer.upload(array, spec.dtype), spec)
