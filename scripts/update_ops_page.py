"""Writes the tables of docs/ops.md again, from the ops' entries. Run it with .venv/bin/python.

With --check it writes nothing, and fails if the page is out of date.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import shardwise as sw
from shardwise._core import facts, own_name, signature

PAGE = Path(__file__).resolve().parent.parent / "docs/ops.md"
FORWARD_OPS = [op for op in sw.ops() if not op.endswith("_grad") and own_name(op) == op]


def attribute(name, default, required, choices):
    listed = f": {', '.join(choices)}" if choices else ""
    return f"`{name}`{'' if required else f' ({default})'}{listed}"


def operands(op, without=()):
    inputs, outputs, attrs = signature(op)
    shown = [attribute(*attr) for attr in attrs if attr[0] not in without]
    return (
        ", ".join(inputs).replace("*", r"\*"),
        "; ".join(shown),
        ", ".join(outputs).replace("*", r"\*"),
    )


def table(header, cells):
    """Ops with the same cells share a row."""
    rows = defaultdict(list)
    for op, own in cells.items():
        rows[own].append(f"`{op}`")
    lines = [header, *([", ".join(ops), *own] for own, ops in rows.items())]
    first, *rest = (f"| {' | '.join(line)} |\n" for line in lines)
    return first + "|---" * len(header) + "|\n" + "".join(rest)


def gradient(op):
    shared = [attr[0] for attr in signature(op)[2] if attr[0] != "dtype"]
    return operands(f"{op}_grad", without=shared)


def names(op):
    _, _, aten, paddle = facts(op)
    return tuple(
        "the same" if each == [op] else ", ".join(each)
        for each in (list(dict.fromkeys(name.partition(".")[0] for name in aten)), paddle)
    )


def table_for(title):
    if title == "Gradients":
        cells = {op: gradient(op) for op in FORWARD_OPS if f"{op}_grad" in sw.ops()}
        return table(["op, with `_grad`", "inputs", "further attributes", "outputs"], cells)
    if title == "Second names":
        others = [op for op in sw.ops() if own_name(op) != op and not op.endswith("_grad")]
        return table(["name", "op"], {op: (f"`{own_name(op)}`",) for op in others})
    if title == "Names":
        return table(["op", "ATen", "Paddle"], {op: names(op) for op in FORWARD_OPS})
    cells = {op: (*operands(op), facts(op)[1]) for op in FORWARD_OPS if facts(op)[0] == title}
    return table(["op", "inputs", "attributes", "outputs", "notes"], cells)


def main():
    old = PAGE.read_text()
    marked = re.compile(r"(<!-- table: (.*) -->\n)(?:\|.*\n)*")
    missing = {facts(op)[0] for op in FORWARD_OPS} - {title for _, title in marked.findall(old)}
    if missing:
        sys.exit(f"docs/ops.md needs the line <!-- table: {min(missing)} -->")
    new = marked.sub(lambda found: found[1] + table_for(found[2]), old)
    if "--check" not in sys.argv:
        PAGE.write_text(new)
    elif new != old:
        sys.exit("docs/ops.md is out of date. Run .venv/bin/python scripts/update_ops_page.py")


if __name__ == "__main__":
    main()
