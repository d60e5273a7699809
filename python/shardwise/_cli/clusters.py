"""Clusters on the command line, and the one model or plan that is asked about."""

from __future__ import annotations

import argparse
import os
from typing import Any

from .. import Cluster, Graph, Plan, _core, load
from .._documents import content, from_document, is_page, to_document
from .._files import check_outputs
from . import models, questions


def add_arguments(parser: argparse.ArgumentParser, subject: str) -> None:
    parser.add_argument("subject", metavar="MODEL", help=subject)
    parser.add_argument("--mesh", help="dp=2,tp=4 or 2x4")
    parser.add_argument("--dtype", help="of a model that is built from its config")
    parser.add_argument("--optimizer", help="adamw (the default), sgd or none")
    questions.add_json_argument(parser)
    group = parser.add_argument_group(
        "the cluster", "figures are for one card, in FLOP/s, bytes, bytes a second and seconds"
    )
    group.add_argument("--cluster", help="a100, h100, h200, p800, or a file from calibrate")
    group.add_argument("--nodes", type=int, help="(default: 1)")
    group.add_argument("--cards", type=int, help="in a node (default: 8)")
    for name in _core.CLUSTER_FIGURES:
        group.add_argument(f"--{name.replace('_', '-')}", type=float, metavar="X")
    models.add_arguments(parser)


def optimizer_of(args: argparse.Namespace) -> str:
    if args.forward and args.optimizer not in (None, "none"):
        raise ValueError("--forward plans no training, so leave --optimizer out")
    return "none" if args.forward else args.optimizer or "adamw"


def refuse_page(path: str | None) -> None:
    if path and is_page(path):
        raise ValueError(f"only autoshard writes a page; give {path} another name")


def cluster_of(args: argparse.Namespace, default: Cluster | None = None) -> Cluster:
    base: object = default
    fields: dict[str, Any] = {}
    if args.cluster and questions.is_file(args.cluster):
        base = load(args.cluster)
        if not isinstance(base, Cluster):
            raise ValueError(f"{args.cluster} holds no cluster")
    elif args.cluster:
        base, fields = None, {"preset": args.cluster}
    if base is not None:
        fields = content(to_document(base))
    for name in ("nodes", "cards", *_core.CLUSTER_FIGURES):
        if getattr(args, name) is not None:
            fields[name] = getattr(args, name)
    if not fields:
        raise ValueError("give --cluster, such as --cluster h100 --nodes 8")
    cluster: Cluster = from_document(to_document({"kind": "cluster", **fields}))
    return cluster


def subject_of(args: argparse.Namespace, needs_mesh: bool) -> Graph | Plan:
    read = [args.subject, os.path.join(args.subject, "config.json"), args.choices, args.cluster]
    check_outputs([args.output] if args.output else [], list(filter(None, read)))
    if models.is_model(args.subject, args) or not questions.is_file(args.subject):
        return models.imported(args.subject, args, needs_mesh)
    if args.dtype is not None:
        raise ValueError("--dtype is for a model that is built from its config")
    subject = load(args.subject)
    if isinstance(subject, Graph):
        return models.laid_out(subject, args)
    if not isinstance(subject, Plan):
        raise ValueError(f"{args.subject} holds no model, graph or plan")
    if args.mesh is not None or models.has_options(args):
        raise ValueError(f"{args.subject} is a plan, which has its own mesh and layouts")
    return subject
