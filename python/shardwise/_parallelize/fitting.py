"""Refuses a plan that is not for this model, these inputs and these ranks."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import itertools
import pickle
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _core
from .._core import Graph, Plan, propagate
from .._import import import_model
from .framework import Framework

_meetings = itertools.count()


@contextlib.contextmanager
def agreed(own: Framework, what: str, value: object) -> Iterator[None]:
    """Every rank raises if the body does on any, or if their values differ.

    It goes by the launcher's store, so that it needs no collective, and nothing can hang in one.
    """
    key, error = f"shardwise/{next(_meetings)}/", None
    try:
        yield
    except Exception as caught:  # Whatever it is, the others must not wait for this rank.
        error = caught
    digest = hashlib.sha256(pickle.dumps(value)).hexdigest()
    text = (
        (str(error) or repr(error) if error else "")[:4000]
        .encode("ascii", "backslashreplace")
        .decode()
    )
    own.store.set(f"{key}{own.rank}", digest + text)
    if own.rank == 0:
        said = [*enumerate(own.store.get(f"{key}{rank}").decode() for rank in range(own.size))]
        faults = [f"on rank {rank}: {text[64:]}" for rank, text in said if text[64:]]
        faults += [f"rank {r} and rank 0 hold different {what}" for r, x in said if x != digest]
        own.store.set(key, "!" + "".join(faults[:1]))
    verdict = own.store.get(key).decode()[1:]
    # The first rank may host the store, and so must not leave before the others have read.
    own.store.set(f"{key}{own.rank}/read", "!")
    for rank in range(own.size if own.rank == 0 and verdict else 0):
        own.store.get(f"{key}{rank}/read")
    if error is not None:
        raise error
    if verdict:
        raise ValueError(verdict)


def check_ranks(own: Framework, plan: Plan) -> None:
    if len(plan.stages) > 1:
        raise ValueError(
            f"the plan has {len(plan.stages)} pipeline stages, and parallelize takes none yet; "
            "plan with stages=1"
        )
    if not _core.roles(plan):
        raise ValueError(f"the plan is for {plan.op} alone; plan the graph that import_model gives")
    if plan.mesh.size != own.size:
        raise ValueError(
            f"the plan is for {plan.mesh.size} ranks, but the world size is {own.size}"
        )
    if plan.mesh.process_ids != tuple(range(own.size)):
        raise ValueError(
            f"the plan is for {plan.mesh!r}, but the frameworks' distributed tensors need the "
            "ranks in order; leave out process_ids"
        )
    for name, spec in plan.given.items():
        if spec.partial:
            raise ValueError(
                f"the plan takes {name!r} as partial, which no model gives; annotate it otherwise"
            )


class Arguments:
    """Names the tensors of a call as `import_model` does."""

    def __init__(self, own: Framework, model: Any) -> None:
        self.own = own
        every = inspect.signature(model.forward).parameters.values()
        self.positional = [
            x.name for x in every if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        ]
        self.rest = next((x.name for x in every if x.kind is x.VAR_POSITIONAL), None)
        self.defaults = {
            x.name: x.default for x in every if isinstance(x.default, bool | int | float | str)
        }

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        named = dict(zip(self.positional, args, strict=False))
        if len(args) > len(named):
            if self.rest is None:
                raise TypeError(
                    f"forward takes {len(named)} arguments by position, not {len(args)}"
                )
            named[self.rest] = args[len(named) :]
        for name in kwargs:
            if name in named:
                raise TypeError(f"forward got two values for {name!r}")
        return {**named, **kwargs}

    def split(self, named: Mapping[str, Any]) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The tensors, and the other values that are not the defaults."""
        tensors, others = {}, []
        pending = list(named.items())
        while pending:
            name, x = pending.pop()
            if self.own.is_tensor(x):
                tensors[name] = x
            elif isinstance(x, list | tuple | dict):
                items = x.items() if isinstance(x, dict) else enumerate(x)
                pending += [(f"{name}_{key}".lower(), item) for key, item in items]
            elif x != self.defaults.get(name):
                others.append((name, x))
        return tensors, tuple(sorted(others, key=lambda pair: pair[0]))


def graph_of(model: Any, inputs: Any) -> Graph:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Shardwise has no rule")  # Its first import said so.
        return import_model(model, inputs)


def refusal(difference: str) -> ValueError:
    return ValueError(f"the plan is for another model, or for other arguments: {difference}")


def replanned(plan: Plan, graph: Graph) -> Plan:
    """For the model as it is in eval mode: the inputs and weights lie as in `plan`, and ops take
    its strategies if they can."""
    roles = _core.roles(plan)
    trains = any(name.endswith(".grad") for name in plan.given.names)
    graph = graph.on(plan.mesh, backward=trains, regather=True, microbatches=plan.microbatches)
    for name in roles:
        graph.annotate(name, plan.given[name])
    with contextlib.suppress(ValueError):
        return propagate(graph, strategies={k: v for k, v in plan.strategies.items() if k in graph})
    return propagate(graph)
