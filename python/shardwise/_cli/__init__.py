"""The `shardwise` command.

Each subcommand is a module here, listed in COMMANDS and imported only when it is used. Its
docstring is its help, and it has EXAMPLES, `configure(parser)` and `run(args)`, which returns
the exit code. For bad input it raises ValueError, TypeError or OSError. If it has
`on_bad_usage(argv, error)`, that hears of arguments that the parser refuses.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import textwrap
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__, _comm
from .console import BAD_INPUT, BROKEN_PIPE, FAILED, INTERRUPTED, complain

COMMANDS = {
    "infer": "say how an op should run, and what must be communicated",
    "autoshard": "find the fastest plan of a model that fits a cluster",
    "estimate": "say how long a plan takes on a cluster, and whether it fits",
    "calibrate": "measure the cards here, and write a cluster file",
    "verify": "check a plan, or all of an op's strategies, by running them",
    "dump": "list every strategy and reshard cost, for a planner",
    "show": "draw which device holds which block",
    "ops": "list the ops",
    "devices": "list the devices, and test their cards and collectives",
    "audit": "judge Paddle's or DTensor's own sharding rules",
}

EXAMPLES = """
shardwise infer matmul --mesh dp=2,tp=4 '64x512:S(0),S(1)' '512x256:R,S(0)'
shardwise verify matmul --mesh 2x2
shardwise COMMAND --help
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None, examples: str, more: str = "") -> None:
        super().__init__(
            prog=prog,
            description=description,
            epilog=f"{more}examples:\n{textwrap.indent(examples.strip(), '  ')}\n\n"
            "exit status: 0 for success, 1 for a failed check, 2 for bad input",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see '{self.prog} --help'")


def _command(argv: Sequence[str]) -> str:
    listing = "".join(f"  {name:<10} {summary}\n" for name, summary in COMMANDS.items())
    parser = _Parser(
        "shardwise",
        "Infers how an op shards over a device mesh, and checks the answer by running it.",
        EXAMPLES,
        f"commands:\n{listing}\n",
    )
    parser.add_argument("--version", action="version", version=f"shardwise {__version__}")
    parser.add_argument("command", metavar="COMMAND", help="one of the commands below")
    name: str = parser.parse_args(argv[:1]).command
    if name not in COMMANDS:
        import difflib

        near = difflib.get_close_matches(name, COMMANDS, 1)
        hint = f"did you mean {near[0]!r}?" if near else f"use one of {', '.join(COMMANDS)}"
        raise ValueError(f"unknown command {name!r}; {hint}")
    return name


def _run(argv: Sequence[str]) -> int:
    name = _command(argv)
    module = importlib.import_module(f"{__name__}.{name}")
    parser = _Parser(f"shardwise {name}", module.__doc__, module.EXAMPLES)
    module.configure(parser)
    try:
        args = parser.parse_intermixed_args(argv[1:])
    except ValueError as error:
        if hasattr(module, "on_bad_usage"):
            module.on_bad_usage(argv[1:], error)
        raise
    code: int = module.run(args)
    sys.stdout.flush()
    return code


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code, problem = _run(sys.argv[1:] if argv is None else argv), ""
    except BrokenPipeError:
        # Or Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except KeyboardInterrupt:
        complain("interrupted")
        return INTERRUPTED
    except OSError as error:
        code = BAD_INPUT
        problem = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except (ValueError, TypeError, ImportError) as error:
        code, problem = BAD_INPUT, str(error)
    except MemoryError:
        code, problem = BAD_INPUT, "out of memory; use smaller shapes or fewer devices"
    except RuntimeError as error:
        code, problem = FAILED, str(error)
    if problem:
        complain(problem)
    # With one rank a process, all exit with one status.
    return _comm.finish(code, problem)
