"""Runs the GPU tests and benchmarks from a kit that `scripts/wheel --kit` made.

It needs no network and no compiler, and installs nothing. Run it with the Python that has PyTorch.
The exit status is 0 if all passed, 1 if anything failed, 2 for bad arguments, and 3 if nothing
failed but a part ran out of time or no test ran on a CUDA GPU.
"""

import argparse
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CUDA_DEVICES = ("cuda", "torch:cuda")
DEVICES = (*CUDA_DEVICES, "opencl", "torch:cpu")
GRACE = 3  # Seconds between interrupting a part and killing it.
# The line that GoogleTest, or pytest -v, prints as a test ends.
OUTCOMES = {
    "passed": r"^\[ +OK \]|::.* PASSED\b",
    "failed": r"^\[  FAILED  \] .*/.* ms\)$|::.* (?:FAILED|ERROR) +\[",
    "skipped": r"^\[  SKIPPED \] .*/.* ms\)$|::.* SKIPPED\b",
}
OPEN = """
import sys, numpy, shardwise as sw
if not sw.__file__.startswith(sys.argv[2]):
    sys.exit(f"{sw.__file__} hides the kit's Shardwise; use another Python")
try:
    device = sw.Device(sys.argv[1])
except ValueError as error:
    sys.exit(str(error))
if device.name.startswith("torch:"):
    import torch
    count = torch.cuda.device_count() if device.name == "torch:cuda" else 0
    cards = [torch.cuda.get_device_name(card) for card in range(count)] or ["the CPU"]
    cards.append(f"PyTorch {torch.__version__}")
else:
    (cards,) = (cards for name, cards, _ in sw._core.list_devices() if name == device.name)
print(*cards, f"NumPy {numpy.__version__}", sep=", ")
"""


@dataclass
class Part:
    device: str
    name: str
    kind: str  # "open", "tests" or "figures".
    weight: int  # Its share of the time.
    command: list[str | Path]
    result: str = "not run"
    detail: str = ""
    seconds: float = 0
    passed: int = 0


def parts_for(device: str, programs: Path, output: Path) -> list[Part]:
    python = sys.executable
    pytest = [python, "-m", "pytest", "-v", "--color=no", "-p", "no:cacheprovider"]
    pytest += ["-k", f"[{device} or -{device}"]  # The cases that have it as a parameter.
    parts = [Part(device, "open", "open", 2, [python, "-c", OPEN, device, programs])]
    if device.startswith("torch:"):
        sweeps = [*pytest, "frameworks/test_sweeps.py", "frameworks/test_pytorch_card.py"]
        parts.append(Part(device, "sweeps", "tests", 8, sweeps))
    else:
        tests = [programs / "devices_test", f"--gtest_filter=*/{device}", "--gtest_color=no"]
        speeds = [programs / "device_kernels", f"--benchmark_filter=^{device}/"]
        speeds += ["--benchmark_min_time=0.2s", f"--benchmark_out={output}/kernels-{device}.json"]
        parts += [
            Part(device, "kernels", "tests", 4, tests),
            Part(device, "sweeps", "tests", 4, [*pytest, "devices/test_sweeps.py"]),
            Part(device, "kernel speeds", "figures", 2, speeds),
        ]
    runs = [python, ROOT / "benchmarks/device_runs.py", device]
    return [*parts, Part(device, "whole runs", "figures", 2, runs)]


def unpack(kit: Path, folder: Path) -> dict[str, str]:
    """Returns the variables under which what it unpacked is used."""
    for wheel in kit.glob("*.whl"):
        # The machine's PyTorch and its NumPy belong together, and so may NumPy and ml_dtypes.
        name = wheel.name.partition("-")[0]
        if name not in ("numpy", "ml_dtypes") or not importlib.util.find_spec(name):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
    subprocess.run(["tar", "-xmzf", kit / "programs.tar.gz", "-C", folder], check=True)
    cublas = {file.parent for p in sys.path for file in Path(p).glob("nvidia/*/lib/libcublas.so*")}

    def joined(name: str, *folders: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))

    return os.environ | {
        "PYTHONPATH": joined("PYTHONPATH", folder),
        "LD_LIBRARY_PATH": joined("LD_LIBRARY_PATH", *sorted(cublas)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
        "SHARDWISE_MODULE_PATH": "",
    }


def run(part: Part, limit: float, environment: dict[str, str]) -> str:
    """Fills in the part's result, and returns what it printed."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            part.command,
            cwd=ROOT / "tests/python",
            env=environment | {"SHARDWISE_TEST_DEVICE": part.device, "SHARDWISE_THOROUGH": "1"},
            stdout=log,
            stderr=log,
        )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
            process.send_signal(signal.SIGINT)  # pytest then says why tests failed.
            try:
                process.wait(GRACE)
            except subprocess.TimeoutExpired:
                process.kill()  # With no wait: a process can hang in a driver.
        log.seek(0)
        text = log.read()
    part.seconds = time.monotonic() - start
    counts = {name: len(re.findall(line, text, re.MULTILINE)) for name, line in OUTCOMES.items()}
    part.passed = counts["passed"]
    if part.kind == "tests":
        part.detail = ", ".join(f"{count} {name}" for name, count in counts.items())
    elif part.kind == "open" or status:
        part.detail = text.strip().rpartition("\n")[2]
    if status or counts["failed"] or (status == 0 and part.kind == "tests" and not part.passed):
        part.result = "FAILED"
    else:
        part.result = "CUT SHORT" if status is None else "ok"
    return text


def row(part: Part) -> str:
    detail = part.detail.replace("|", "/")
    return f"| {part.device} | {part.name} | {part.result} | {part.seconds:.0f} | {detail} |"


def verdict(parts: list[Part]) -> tuple[int, str]:
    failed = [f"{p.device} {p.name}" for p in parts if p.result == "FAILED"]
    cut = [f"{p.device} {p.name}" for p in parts if p.result == "CUT SHORT"]
    lines = [f"FAILED: {'; '.join(failed)}."] if failed else []
    lines += [f"INCOMPLETE, for lack of time: {'; '.join(cut)}."] if cut else []
    if not any(p.passed for p in parts if p.device in CUDA_DEVICES):
        lines.append("NO GPU RESULT: no test passed on a CUDA GPU.")
    if lines:
        return 1 if failed else 3, "\n".join(lines)
    return 0, f"All parts passed on {', '.join(dict.fromkeys(p.device for p in parts))}."


def check(parts: list[Part], kit: Path, output: Path, deadline: float, folder: Path) -> int:
    (wheel,) = kit.glob("shardwise-*.whl")
    head = f"{wheel.name} on {platform.platform()}, with Python {platform.python_version()}\n\n"
    head += "| device | part | result | seconds | detail |\n|---|---|---|---|---|"

    def summarise(ending: str) -> None:
        (output / "summary.md").write_text("\n".join([head, *map(row, parts), "", ending, ""]))

    print(head, flush=True)
    environment = unpack(kit, folder)
    # Only the programs get the C++ runtime that came with them.
    libraries = [folder, folder / "shardwise", folder / "shardwise.libs"]
    search = os.pathsep.join(filter(None, [*map(str, libraries), environment["LD_LIBRARY_PATH"]]))
    unusable = set()
    for index, part in enumerate(parts):
        summarise("INCOMPLETE: the run did not reach its end.")
        if part.device in unusable:
            part.result, part.detail = "skipped", "the device did not open"
        else:
            # What a part leaves of its time goes to those after it.
            weights = sum(p.weight for p in parts[index:] if p.device not in unusable)
            limit = max(deadline - GRACE - time.monotonic(), 0) * part.weight / weights
            own = {} if part.command[0] == sys.executable else {"LD_LIBRARY_PATH": search}
            text = run(part, limit, environment | own)
            with (output / ("figures.md" if part.kind == "figures" else "tests.log")).open(
                "a"
            ) as f:
                f.write(f"## {part.device}, {part.name}: {part.result}\n\n{text}\n")
            if part.kind == "open" and part.result == "FAILED":
                unusable.add(part.device)
        print(row(part), flush=True)
    status, ending = verdict(parts)
    summarise(ending)
    print(f"\n{ending}\nThe logs and figures are in {output}.")
    return status


def main() -> int:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path, help="the folder that scripts/wheel --kit filled")
    parser.add_argument("output", type=Path, help="a new or empty folder for the results")
    parser.add_argument(
        "--device",
        action="append",
        choices=DEVICES,
        help="may be repeated; by default cuda and torch:cuda",
    )
    parser.add_argument("--seconds", type=int, default=450, help="for all parts; by default 450")
    args = parser.parse_args()
    kit, output = args.kit.resolve(), args.output.resolve()
    wheels = list(kit.glob("shardwise-*.whl"))
    if len(wheels) != 1 or not (kit / "programs.tar.gz").is_file():
        parser.error(f"{kit} is not a kit; make one with scripts/wheel --kit")
    if "-cp{}{}-".format(*sys.version_info) not in wheels[0].name:
        parser.error(f"{wheels[0].name} is not for Python {platform.python_version()}")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        parser.error(f"{output} is not an empty folder")
    if args.seconds <= 0:
        parser.error("--seconds must be positive")
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        devices, folder = dict.fromkeys(args.device or CUDA_DEVICES), Path(name)
        parts = [part for device in devices for part in parts_for(device, folder, output)]
        # Every device opens first, and figures come last, when the tests have left their time.
        parts.sort(key=lambda part: ("open", "tests", "figures").index(part.kind))
        return check(parts, kit, output, start + args.seconds, folder)


if __name__ == "__main__":
    sys.exit(main())
