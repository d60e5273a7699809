"""Finds the fastest way to train a model on a cluster, among those that fit its cards."""

from __future__ import annotations

import argparse

from .. import Graph, _core, autoshard
from .._documents import is_page
from . import clusters
from .console import OK, write
from .questions import Answers

EXAMPLES = """
shardwise autoshard config.json --cluster h100 --nodes 8 --batch 128 --seq 8192
shardwise autoshard graph.json --cluster cluster.json --mesh dp=2,tp=4 -o plan.html
shardwise autoshard config.json --cluster a100 --memory 40e9 --recompute 'model.layers.*' --json
shardwise autoshard config.json --cluster p800 --stages 2 --microbatches 4 --mesh tp=4
"""


def configure(parser: argparse.ArgumentParser) -> None:
    clusters.add_arguments(parser, "a model or a graph")
    parser.add_argument("-o", "--output", metavar="FILE", help="a page (.html), or the plan")
    parser.add_argument("--full", action="store_true", help="list every step")
    parser.add_argument("--stages", type=int, metavar="N", help="with --mesh for each of them")
    parser.add_argument("--chunks", type=int, metavar="N", help="the runs of layers on a stage")
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--recompute",
        action="append",
        metavar="GLOB",
        help="recompute those modules and no others (default: where it pays)",
    )
    group.add_argument("--no-recompute", action="store_true", help="keep every activation")


def run(args: argparse.Namespace) -> int:
    if args.regather:
        raise ValueError("autoshard chooses which weights to gather anew; leave --regather out")
    optimizer = clusters.optimizer_of(args)
    if args.recompute and optimizer == "none":
        raise ValueError("--recompute is for a backward pass, and this plan has none")
    cluster = clusters.cluster_of(args)
    graph = clusters.subject_of(args, needs_mesh=False)
    if not isinstance(graph, Graph):
        raise ValueError(f"{args.subject} is a plan already; give its model or graph")
    plan = autoshard(
        graph,
        cluster,
        optimizer=optimizer,
        recompute=args.recompute or not args.no_recompute,
        stages=args.stages,
        chunks=args.chunks,
        microbatches=args.microbatches,
    )
    if args.output and is_page(args.output):
        write(_core.page(plan), args.output)
        args.output = None
    elif args.output not in (None, "-"):
        Answers([plan]).write(args, lambda _: plan.explain(full=args.full))
        args.output, args.json = None, False
    Answers([plan]).write(args, lambda _: plan.explain(full=args.full))
    return OK
