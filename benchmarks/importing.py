"""Times the import of Llama-3 8B beside torch.export, and the check of its plan."""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from measure import figure, parser, row, seconds, table

import shardwise as sw

CONFIG = Path(__file__).parents[1] / "examples/configs/llama3_8b.json"


def main() -> None:
    quick = parser(__doc__).parse_args().quick
    export, exporting, graphs = torch.export.export, [], []

    def timed_export(*args, **kwargs):
        programs = []
        exporting.append(seconds(lambda: programs.append(export(*args, **kwargs))))
        return programs[0]

    with tempfile.TemporaryDirectory() as folder:
        config, stored = Path(folder, "config.json"), Path(folder, "plan.pb")

        def bring(layers: int) -> None:
            config.write_text(
                json.dumps(json.loads(CONFIG.read_text()) | {"num_hidden_layers": layers})
            )
            mesh = sw.Mesh({"dp": 2, "tp": 4})
            graphs.append(
                sw.import_model(config, mesh=mesh, layouts="tp_plan", batch=128, seq=8192)
            )

        with mock.patch.object(torch.export, "export", timed_export):
            if not quick:
                bring(1)  # It loads the libraries.
            ours = seconds(lambda: bring(1 if quick else 32)) - exporting[-1]
        planning = seconds(lambda: sw.propagate(graphs[-1]).comm_bytes)
        sw.save(sw.propagate(graphs[-1]), stored)
        command = [sys.executable, "-m", "shardwise", "verify", "--shrink", stored]
        checking = seconds(lambda: subprocess.run(command, check=True, capture_output=True))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    title = "Llama-3 8B with 128 x 8192 tokens, under its tp_plan on 2x4, in seconds"
    columns = ["torch.export", "the rest of the import", "ratio", "propagate", "verify --shrink"]
    table(title, *columns, "its peak, MiB")
    ratio = figure(ours / exporting[-1])
    row(*map(figure, (exporting[-1], ours)), ratio, *map(figure, (planning, checking, peak)))


if __name__ == "__main__":
    main()
