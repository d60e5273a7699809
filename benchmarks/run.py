"""Runs the benchmarks, each with its peers in turn, and prints the ratios as Markdown.

Run scripts/test or `scripts/setup test && scripts/build --tests` first, and leave the machine idle.
"""

import os
import subprocess
import sys
from pathlib import Path

from measure import parser

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE.parent / "build/release/benchmarks"
SCRIPTS = ["inference", "search", "reshard", "verification", "host_kernels", "ranks", "memory"]
SCRIPTS += ["dump", "graphs", "importing", "planner", "published", "steps"]
# Each with the arguments of a quick run.
COMPILED = {
    "engine": ["--benchmark_min_time=0", "--benchmark_filter=/1$"],
    "device_kernels": ["--quick", "--benchmark_min_time=0", "--benchmark_filter=host"],
}


def command(name: str, quick: bool) -> list[str | Path]:
    if name in SCRIPTS:
        return [sys.executable, HERE / f"{name}.py", *["--quick"] * quick]
    return [PROGRAMS / name, *(COMPILED[name] if quick else [])]


def main() -> int:
    known = [*SCRIPTS, *COMPILED]
    arguments = parser(__doc__)
    arguments.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(known)}")
    args = arguments.parse_args()
    names = args.names or known
    for name in names:
        if name not in known:
            arguments.error(f"there is no benchmark {name!r}; use some of {', '.join(known)}")
        if name in COMPILED and not (PROGRAMS / name).exists():
            arguments.error(f"{name} is not built; run scripts/build --tests")
    # These would hold every side's OpenBLAS to the kernels of an older CPU.
    pinning = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    if any(name in os.environ for name in pinning):
        print(f"Note: {' or '.join(pinning)} is set, and may slow the matrix products.")
    failed = []
    for name in names:
        print(f"\n## {name}", flush=True)
        if subprocess.run(command(name, args.quick), check=False).returncode != 0:
            failed.append(name)
    if failed:
        print(f"\nThese did not finish: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
