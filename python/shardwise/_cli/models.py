"""Models and graphs on the command line, and the options that lay them out."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from .. import Graph, import_model
from .arguments import parse_mesh
from .console import printable
from .progress import Progress

OPTIONS = ("batch", "seq", "layout", "stationary", "choices", "regather", "forward", "microbatches")
_MOST_CONFIG_BYTES = 1 << 22


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "a graph, or a model: a config.json, its folder or name, or a .pt2 file",
        "such as: config.json --mesh dp=2,tp=4 --batch 8 --seq 4096 --layout tp_plan",
    )
    group.add_argument("--batch", type=int, help="for a model of transformers (default: 8)")
    group.add_argument("--seq", type=int, help="its tokens a sample (default: up to 1024)")
    group.add_argument(
        "--layout",
        action="append",
        metavar="GLOB=PLACEMENTS",
        help="annotate the tensors of those names; or tp_plan, for the model's own",
    )
    group.add_argument(
        "--stationary",
        action="append",
        metavar="AXIS=KIND",
        help="keep the splits of weights or of activations along that axis",
    )
    group.add_argument("--microbatches", type=int, metavar="N", help="cut the batch into so many")
    group.add_argument("--choices", metavar="FILE", help="a planner's strategies and layouts")
    for flag, meaning in [
        ("--regather", "gather weights anew for the backward pass"),
        ("--forward", "plan no backward pass"),
    ]:
        group.add_argument(flag, action="store_true", default=None, help=meaning)


def has_options(args: argparse.Namespace) -> bool:
    return any(getattr(args, option) is not None for option in OPTIONS)


def is_model(word: str, args: argparse.Namespace) -> bool:
    if word.lower().endswith(".pt2"):
        return True
    if os.path.isdir(word):
        return os.path.isfile(os.path.join(word, "config.json"))
    if not os.path.exists(word):
        is_name = has_options(args) or ("/" in word and args.mesh is not None)
        return is_name and not word.lower().endswith((".json", ".jsonl", ".pb", "-"))
    if not os.path.isfile(word) or os.path.getsize(word) > _MOST_CONFIG_BYTES:
        return False
    try:
        fields = json.loads(Path(word).read_bytes())
    except (ValueError, RecursionError):
        return os.path.basename(word) == "config.json" and has_options(args)
    return isinstance(fields, dict) and not fields.keys().isdisjoint(
        ("model_type", "architectures")
    )


def _pairs(texts: list[str], option: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals:
            raise ValueError(f"cannot read --{option} {text!r}; write it as {example}")
        pairs.pop(key.strip(), None)  # A later one wins.
        pairs[key.strip()] = value.strip()
    return pairs


def _choices(path: str | None) -> dict[str, Any]:
    try:
        choices = json.loads(Path(path).read_bytes()) if path else {}
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if not isinstance(choices, dict) or choices.keys() - {"strategies", "layouts"}:
        raise ValueError(f"{path} must be an object with the keys strategies and layouts")
    return choices


def _changes(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of Graph.on."""
    choices = _choices(args.choices)
    patterns = [text for text in args.layout or () if text != "tp_plan"]
    layouts = _pairs(patterns, "layout", "'*.up.weight=R,S(0)'")
    return {
        "mesh": None if args.mesh is None else parse_mesh(args.mesh),
        "layouts": {**choices.get("layouts", {}), **layouts},
        "backward": False if args.forward else None,
        "regather": args.regather,
        "stationary": _pairs(args.stationary or [], "stationary", "tp=weights") or None,
        "microbatches": args.microbatches,
        "strategies": choices.get("strategies"),
    }


def laid_out(graph: Graph, args: argparse.Namespace) -> Graph:
    if args.batch or args.seq or "tp_plan" in (args.layout or ()):
        raise ValueError("--batch, --seq and tp_plan are for a model of transformers")
    return graph.on(**_changes(args))


def imported(word: str, args: argparse.Namespace, needs_mesh: bool = True) -> Graph:
    changes = _changes(args)
    if needs_mesh and changes["mesh"] is None:
        raise ValueError(f"{word} is a model, which needs a mesh, such as --mesh dp=2,tp=4")
    print(f"importing {printable(word)}", file=sys.stderr, flush=True)
    progress = Progress(verb="importing", unit="layer")
    with progress.part(word) as show, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "Shardwise")
        graph = import_model(
            word,
            mesh=changes["mesh"],
            layouts="tp_plan" if "tp_plan" in (args.layout or ()) else None,
            batch=args.batch,
            seq=args.seq,
            dtype=args.dtype,
            progress=show,
        )
    for warning in caught:
        print(warning.message, file=sys.stderr)
    return graph.on(**changes)
