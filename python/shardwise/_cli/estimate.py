"""Says how long a plan takes on a cluster, and whether it fits. It propagates a graph first."""

from __future__ import annotations

import argparse

from .. import Plan, estimate, propagate
from .._documents import content, to_document
from . import clusters
from .console import OK
from .questions import Answers

EXAMPLES = """
shardwise estimate plan.pb --cluster h200
shardwise estimate config.json --cluster h100 --mesh dp=2,tp=4 --seq 4096 --layout tp_plan
"""


def configure(parser: argparse.ArgumentParser) -> None:
    clusters.add_arguments(parser, "a plan, or a model or a graph with its layouts")
    parser.add_argument("-o", "--output", metavar="FILE", help="write here, atomically")


def run(args: argparse.Namespace) -> int:
    clusters.refuse_page(args.output)
    subject = clusters.subject_of(args, needs_mesh=True)
    optimizer = clusters.optimizer_of(args)
    plan = (
        subject if isinstance(subject, Plan) else propagate(subject, backward=optimizer != "none")
    )
    own = content(to_document(plan))["optimizer"] if plan.cluster else "adamw"
    cluster = clusters.cluster_of(args, plan.cluster)
    found = estimate(plan, cluster, optimizer=args.optimizer or own)
    Answers([found]).write(args, lambda _: f"{found}\n{cluster.note}".strip())
    return OK
