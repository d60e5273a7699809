"""Estimates beside the published step times of GPT models on A100s, under Megatron's recipes.

Each row of the file gives a step's seconds, or else the TFLOP/s of a card. `microbatch`
is the samples of one on a replica. Where that or `chunks` is blank, the planner chooses.
"""

import csv
from pathlib import Path
from typing import Any

from measure import figure, parser, row, table

import shardwise as sw

ROWS = Path(__file__).with_suffix(".csv")
SEQ, VOCABULARY = 2048, 51200
# "selective" comes with sequence parallelism.
RECOMPUTED = {"none": False, "all": "layer*", "selective": "layer*.core"}


class Gpt:
    """On a (dp, tp) mesh. Attention is not fused: its scores pass through softmax and dropout."""

    def __init__(self, mesh: sw.Mesh, heads: int, hidden: int, splits_sequence: bool) -> None:
        self.graph = sw.Graph(mesh, stationary={0: "activations", 1: "weights"})
        self.heads, self.hidden = heads, hidden
        self.stream = "S(0),S(1)" if splits_sequence else "S(0),R"

    def call(self, op: str, name: str, layout: str, *inputs: Any, **attrs: object) -> Any:
        made = self.graph.call(op, list(inputs), attrs, name=name)
        made = made if isinstance(made, sw.GraphTensor) else made[0]
        self.graph.annotate(made, layout)
        return made

    def weight(self, name: str, shape: list[int], layout: str = "R") -> sw.GraphTensor:
        return self.graph.weight(name, shape, f"R,{layout}", dtype="float16")

    def norm(self, name: str, x: sw.GraphTensor) -> Any:
        scale, bias = (self.weight(f"{name}.{part}", [self.hidden]) for part in ("weight", "bias"))
        return self.call("layer_norm", name, self.stream, x, scale, bias, begin_norm_axis=2)

    def column(self, name: str, x: sw.GraphTensor, width: int, activation: str = "none") -> Any:
        weight = self.weight(f"{name}.weight", [self.hidden, width], "S(1)")
        bias = self.weight(f"{name}.bias", [width], "S(0)")
        op = "fused_gemm_epilogue"
        return self.call(op, name, "S(0),S(2)", x, weight, bias, activation=activation)

    def add_back(self, name: str, x: sw.GraphTensor, wide: sw.GraphTensor) -> Any:
        weight = self.weight(f"{name}.weight", [wide.shape[-1], self.hidden], "S(0)")
        narrow = self.call("matmul", name, self.stream, wide, weight)
        dropped = self.call("dropout", f"{name}.dropout", self.stream, narrow, p=0.1)
        return self.call("add", f"{name}.sum", self.stream, x, dropped)

    def layer(self, name: str, x: sw.GraphTensor) -> Any:
        call, heads, wide, swap = self.call, "S(0),S(1)", "S(0),S(2)", [0, 2, 1, 3]
        normed, qkv = self.norm(f"{name}.first", x), []
        for part in (f"{name}.{letter}" for letter in "qkv"):
            flat = self.column(part, normed, self.hidden)
            split = call("reshape", f"{part}.split", wide, flat, shape=[0, 0, self.heads, -1])
            qkv.append(call("transpose", f"{part}.heads", heads, split, perm=swap))
        scores = call("matmul", f"{name}.core.scores", heads, *qkv[:2], trans_y=True)
        shares = call("softmax", f"{name}.core.shares", heads, scores)
        dropped = call("dropout", f"{name}.core.dropout", heads, shares, p=0.1)
        mixed = call("matmul", f"{name}.core.mixed", heads, dropped, qkv[2])
        back = call("transpose", f"{name}.back", wide, mixed, perm=swap)
        merged = call("reshape", f"{name}.merged", wide, back, shape=[0, 0, -1])
        x = self.add_back(f"{name}.out", x, merged)
        up = self.column(f"{name}.up", self.norm(f"{name}.second", x), 4 * self.hidden, "gelu")
        return self.add_back(f"{name}.down", x, up)

    def model(self, layers: int, batch: int) -> sw.Graph:
        ids, labels = (
            self.graph.input(name, [batch, SEQ], "S(0),R", dtype="int64")
            for name in ("ids", "labels")
        )
        words = self.weight("words", [VOCABULARY, self.hidden], "S(0)")
        x = self.call("embedding", "embedding", self.stream, ids, words)
        for i in range(layers):
            x = self.layer(f"layer{i}", x)
        logits = self.call(
            "matmul", "logits", "S(0),S(2)", self.norm("last", x), words, trans_y=True
        )
        self.graph.output(self.graph.call("cross_entropy", [logits, labels], name="loss"))
        return self.graph


def compare(fields: dict[str, str]) -> tuple[float, float]:
    """The estimated and the published seconds of a step."""
    heads, h, layers, tp, gpus, batch = (
        int(fields[key]) for key in ("heads", "hidden", "layers", "tp", "gpus", "batch")
    )
    pp, chunks, samples = (int(fields.get(key) or 0) for key in ("pp", "chunks", "microbatch"))
    dp = gpus // tp // (pp or 1)
    model = Gpt(sw.Mesh({"dp": dp, "tp": tp}), heads, h, fields["recompute"] == "selective")
    plan = sw.autoshard(
        model.model(layers, batch),
        sw.Cluster("a100", nodes=gpus // 8),
        recompute=RECOMPUTED[fields["recompute"]],
        stages=pp or 1,
        chunks=chunks or None,
        microbatches=batch // dp // samples if samples else None,
    )
    if fields["seconds"]:
        return plan.estimate.seconds, float(fields["seconds"])
    flops = 96 * batch * SEQ * layers * h**2 * (1 + SEQ / 6 / h + VOCABULARY / 16 / layers / h)
    return plan.estimate.seconds, flops / gpus / float(fields["tflops"]) / 1e12


def read_rows(path: Path = ROWS) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, skipinitialspace=True)
        if not {"hidden", "layers", "batch"} <= {*(reader.fieldnames or ())}:
            raise SystemExit(f"{path}: the first line must be as in {ROWS.name}, with commas")
        return [fields for fields in reader if any(fields.values())]


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("file", nargs="?", type=Path, default=ROWS)
    args = arguments.parse_args()
    shown = ["source", "hidden", "layers", "tp", "pp", "gpus", "batch", "recompute"]
    table("A step's seconds", *shown, "estimated", "published", "error")
    errors: dict[str, list[float]] = {}
    for fields in read_rows(args.file)[: 1 if args.quick else None]:
        ours, theirs = compare(fields)
        kind = "With" if int(fields.get("pp") or 1) > 1 else "Without"
        errors.setdefault(kind, []).append(abs(ours / theirs - 1))
        row(*map(fields.get, shown), figure(ours), figure(theirs), f"{ours / theirs - 1:+.1%}")
    print()
    for kind, own in errors.items():
        mean = sum(own) / len(own)
        print(f"{kind} stages, the mean error is {mean:.1%}, and the worst {max(own):.1%}.")
