"""What training needs of a framework, beyond the primitives of its layer."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from .._core import Mesh, TensorSpec
from .._frameworks.layer import Layer, Tensor
from .._interop import from_framework

Group: TypeAlias = Any
Pending: TypeAlias = Any  # A collective that has been started.


class Framework(ABC):
    """This process in a launcher's job. Tensors of collectives are flat."""

    layer: Layer
    rank: int
    size: int
    store: Any  # It has set and get, and all ranks share it.
    # Whether a split output may stay split, as a distributed tensor.
    splits_outputs = False
    # By the name of our kernel: its own, for a tensor or with a gradient after it.
    activations: Mapping[str, Callable[..., Tensor]]

    def __init__(self) -> None:
        self._groups: dict[tuple[int, ...], Group] = {}

    def group(self, mesh: Mesh, axes: Sequence[int]) -> Group:
        """This rank's along `axes`. Every rank asks for the same ones, in one order."""
        ids = np.moveaxis(np.arange(mesh.size).reshape(mesh.shape), axes, range(len(axes)))
        rows = ids.reshape(np.prod(ids.shape[: len(axes)], dtype=int), -1).T
        every = [tuple(sorted(row)) for row in rows.tolist()]
        for members in every:
            if members not in self._groups:
                self._groups[members] = self.new_group(list(members))
        return next(self._groups[members] for members in every if self.rank in members)

    @abstractmethod
    def join(self, mesh: Mesh) -> None:
        """Makes the groups that its distributed tensors on `mesh` will need."""

    @abstractmethod
    def new_group(self, members: list[int]) -> Group: ...

    @abstractmethod
    def all_gather(self, x: Tensor, group: Group) -> Pending: ...

    @abstractmethod
    def reduce_scatter(self, x: Tensor, reduce: str, group: Group) -> Pending: ...

    @abstractmethod
    def all_reduce(self, x: Tensor, reduce: str, group: Group) -> Pending: ...

    @abstractmethod
    def all_to_all(self, x: Tensor, sent: list[int], taken: list[int], group: Group) -> Pending: ...

    @abstractmethod
    def wait(self, pending: Pending) -> Tensor: ...

    @abstractmethod
    def broadcast(self, x: Tensor) -> Tensor:
        """The first rank's, on this rank's card."""

    @abstractmethod
    def first_draw(self) -> Tensor:
        """A whole number from the first rank's generator, on the host."""

    @abstractmethod
    def has_layout(self, spec: TensorSpec) -> bool:
        """For one that is not interleaved, with its axes in order."""

    @abstractmethod
    def distributed(self, local: Tensor, spec: TensorSpec) -> Tensor: ...

    @abstractmethod
    def is_distributed(self, x: Tensor) -> bool: ...

    def layout_of(self, x: Tensor) -> TensorSpec | None:
        return from_framework(x) if self.is_distributed(x) else None

    @abstractmethod
    def assign(self, target: Tensor, x: Tensor) -> None: ...

    @abstractmethod
    def local(self, x: Tensor) -> Tensor:
        """The shard of a distributed tensor, or else `x`. It shares memory, but no gradient."""

    @abstractmethod
    def whole(self, x: Tensor) -> Tensor:
        """An ordinary tensor on this rank's card, through which gradients flow."""

    @abstractmethod
    def version(self, x: Tensor) -> int:
        """It rises as `x` is written to."""

    @abstractmethod
    def is_tensor(self, x: object) -> bool: ...

    @abstractmethod
    def has_values(self, x: Tensor) -> bool: ...

    def initialise(self, model: Any, module: Any, name: str) -> None:  # noqa: B027
        """Gives values to a buffer that no checkpoint has, if the model knows how."""

    @abstractmethod
    def wants_grad(self, x: Tensor) -> bool: ...

    @abstractmethod
    def stand_in(self, spec: TensorSpec, role: str, wants_grad: bool) -> Any:
        """What `import_model` takes for a tensor that has no values."""

    @abstractmethod
    def parameter(self, x: Tensor, old: Tensor) -> Tensor:
        """With the hooks and attributes of `old`, and that very object if it can be."""

    @abstractmethod
    def modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        """Under all their names, with `model` itself."""

    @abstractmethod
    def watch(self, model: Any, hook: Callable[[Any, Any, Any], None]) -> Any:
        """`hook` gets the model, its inputs and its outputs, until the result's `remove`."""

    @abstractmethod
    def stored_shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        """Of the tensors in a checkpoint of its own."""

    @abstractmethod
    def load(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """Fills distributed tensors from one."""

    def run_unseen(
        self, call: Callable[..., list[Tensor]], results: Sequence[tuple[str, int]]
    ) -> Callable[..., Sequence[Tensor]]:
        """`call`, which looks at values, in a form that a compiler can pass over."""
        return call

    def keep_apart(self, values: dict[int, Tensor], again: Collection[int], grad: Tensor) -> None:  # noqa: B027
        """Stops a compiler from taking what the backward pass makes again from the forward pass."""

    @abstractmethod
    def as_planned(self) -> AbstractContextManager[object]:
        """Without automatic casts."""

    @abstractmethod
    def as_usual(self) -> AbstractContextManager[object]:
        """Without those or any other mode that the caller is in."""

    @abstractmethod
    def generator(self) -> Any:
        """The one from which this rank's card draws."""

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        generator = self.generator()
        state = generator.get_state()
        generator.manual_seed(seed)
        try:
            yield
        finally:
            generator.set_state(state)

    @abstractmethod
    def uniform(self, size: int) -> Tensor: ...

    @abstractmethod
    def gradients(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
    ) -> Sequence[Tensor]: ...

    @abstractmethod
    def concat(self, parts: Sequence[Tensor], dim: int) -> Tensor: ...

    @abstractmethod
    def zeros(self, shape: Sequence[int], dtype: str) -> Tensor: ...

    @abstractmethod
    def select(self, x: Tensor, ids: Tensor, dim: int) -> Tensor:
        """An id outside the dim is an error, and so is a negative one."""

    def rows(self, x: Tensor, ids: Tensor) -> Tensor:
        return self.select(x, ids, 0)

    @abstractmethod
    def address(self, x: Tensor) -> int:
        """Of the memory that it is a view of."""

    def apart(self, results: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
        """With a copy for each that shares memory."""
        taken, made = {self.address(x) for x in others}, []
        for x in results:
            made.append(x.clone() if self.address(x) in taken else x)
            taken.add(self.address(x))
        return made

    @abstractmethod
    def add_rows(self, total: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
        """It may write to `total`. Equal tensors give equal sums."""

    @abstractmethod
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, causal: bool, scale: float, rate: float
    ) -> Tensor:
        """On [batch, seq, heads, head_dim]. k and v may have fewer heads. A mask is added."""

    @abstractmethod
    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float
    ) -> Sequence[Tensor]:
        """Of a matrix's rows, with their means and variances."""

    def layer_norm_grad(
        self,
        x: Tensor,
        weight: Tensor,
        mean: Tensor,
        variance: Tensor,
        grad: Tensor,
        epsilon: float,
    ) -> Sequence[Tensor]:
        """Those of x, the weight and a bias."""
        return self.gradients(
            lambda x, weight, bias: self.layer_norm(x, weight, bias, epsilon)[0],
            [x, weight, weight],
            grad,
        )

    @abstractmethod
    def fuses_rms_norm(self, dtype: str) -> bool:
        """Whether the layer's `rms_norm` is one kernel, with one for its gradient."""
