"""What the benchmarks share: timing two sides in turn, and printing ratios."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence


def parser(description: str | None) -> argparse.ArgumentParser:
    """The arguments that every benchmark takes."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument(
        "--quick", action="store_true", help="tiny sizes: shows that it runs, and measures nothing"
    )
    return arguments


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turn(sides: Sequence[Callable[[], float]], rounds: int) -> list[float]:
    """The median of the figures that each side returns.

    The sides alternate, so that a busy moment slows all of them. A first round warms them up.
    """
    figures = [[side() for side in sides] for _ in range(rounds + 1)][1:]
    return [statistics.median(column) for column in zip(*figures, strict=True)]


def row(*cells: object) -> None:
    print("|", " | ".join(str(cell) for cell in cells), "|", flush=True)


def table(title: str, *columns: str) -> None:
    """Starts a Markdown table."""
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def figure(value: float) -> str:
    """About three significant digits."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"
