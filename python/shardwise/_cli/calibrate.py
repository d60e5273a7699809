"""Measures the cards' products, memory and collectives, and writes a cluster for autoshard.

Alone it uses the cards of this node. Under a launcher it uses the launcher's own collectives, and
measures the network too if the processes span several nodes.
"""

from __future__ import annotations

import argparse
import sys

from .. import _comm, _core, _setup, save
from .._documents import to_document
from .._files import check_outputs
from .clusters import refuse_page
from .console import OK, write
from .job import DEVICE_OPTIONS, add_options, open_device, read_job, speaks

EXAMPLES = """
shardwise calibrate --device xpu -o cluster.json
python -m paddle.distributed.launch "$(which shardwise)" calibrate --device xpu
"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", dest="file", default="cluster.json", help="(default: cluster.json)"
    )
    parser.add_argument("--memory", type=float, help="a card's bytes (default: as the card says)")
    parser.add_argument("--ranks", type=int, help="without a launcher (default: one a card)")
    parser.add_argument("--seconds", type=float, default=0.2, help="of one timing (default: 0.2)")
    add_options(parser, ("device", *DEVICE_OPTIONS))


def run(args: argparse.Namespace) -> int:
    refuse_page(args.file)
    job = read_job(args)
    check_outputs([args.file], [args.config] if args.config else [])
    device = open_device(job.get("device", "host"), job)
    place = _comm.launch(device.comm)
    if device.comm == "local":
        nodes, cards = 1, len(device.cards) if args.ranks is None else args.ranks
    elif args.ranks is not None:
        raise ValueError("--ranks is for a run without a launcher, which has one rank a process")
    elif place.size % place.local_size:
        raise ValueError(f"{place.size} processes are no whole nodes of {place.local_size}")
    else:
        nodes, cards = place.size // place.local_size, place.local_size
    memory = args.memory
    if memory is None:
        memory = _setup.card_memory(device.name, device._own_card, max(cards, 1))
    if speaks(device):
        print(
            f"timing {nodes * cards} ranks on {device.name}, for about a minute",
            file=sys.stderr,
            flush=True,
        )
    cluster = _core.calibrate(device, nodes, cards, memory, args.seconds)
    if speaks(device):
        write(to_document(cluster).serialize(_core.Format.json))
        if args.file != "-":
            save(cluster, args.file)
    return OK
