"""Run the `gpu` tests, the reference cases and the training benchmark on a GPU, in eight minutes.

    python benchmarks/gpu_check.py [--logs FOLDER] [--device cpu]

It uses the Python that runs it and this checkout's source, and installs nothing. The exit status is
0 if all parts pass, 1 if one fails or runs out of time, and 2 if the check cannot start.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PROBE_END, CHECKS_END, BENCHMARK_END = 90, 270, 470
"""The deadline of each phase, in seconds from the start."""
SHOWN_LINES = 40
SHOWN_ERROR_LINES = 10
"""Standard error is mostly notes, but it ends with the cause of a crash."""
PROBE = """
import sys
try:
    import onnx, onnxruntime, pytest, torch, netwright.cli.main
    from netwright import InputError, Trainer
    from netwright.engine.devices import choose_device
    from netwright.spec.job import Cluster
except ImportError as error:
    sys.exit(f"{sys.executable} lacks a package ({error}). Run: pip install -e '.[dev]'")
try:
    device = choose_device(sys.argv[1], Cluster())
except InputError as error:
    sys.exit(f"There is no usable GPU for PyTorch {torch.__version__}: {error.findings[0].message}")
name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, and no GPU"
print(f"PyTorch {torch.__version__} on {name}")
"""


class Result(NamedTuple):
    """The outcome of one part of the check."""

    name: str
    verdict: str
    seconds: float
    lines: list[str]

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @property
    def last_line(self) -> str:
        return self.lines[-1] if self.lines else "no output"


class Runner:
    """Runs each part in its own process, against one clock, and logs its output."""

    def __init__(self, device: str, logs: Path) -> None:
        self._logs = logs
        self._start = time.monotonic()
        paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        if device == "cpu":
            self._environment["CUDA_VISIBLE_DEVICES"] = "-1"

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def run(self, name: str, arguments: list[str], end: float) -> Result:
        """Run Python with these arguments, and stop it `end` seconds after the runner's start."""
        log = self._logs / f"{name.replace(' ', '-')}.log"
        error_log = log.with_suffix(".err")
        start = self.elapsed
        with log.open("wb") as output, error_log.open("wb") as errors:
            try:
                status = subprocess.call(
                    [sys.executable, "-u", *arguments],
                    cwd=ROOT,
                    env=self._environment,
                    stdout=output,
                    stderr=errors,
                    timeout=end - start,
                )
                verdict = "FAILED" if status else "passed"
            except subprocess.TimeoutExpired:
                verdict = "OUT OF TIME"
        lines = _lines(log)
        if verdict != "passed":
            lines = [*_lines(error_log)[-SHOWN_ERROR_LINES:], *lines]
        return Result(name, verdict, self.elapsed - start, lines)


def _lines(log: Path) -> list[str]:
    return log.read_text("utf-8", "replace").strip().splitlines()


def checks() -> dict[str, list[str]]:
    """Return the parts that check answers. The reference cases take the GPU as `auto` does."""
    tests = sorted((ROOT / "tests").rglob("test_*.py"))
    marked = [str(file) for file in tests if b"mark.gpu" in file.read_bytes()]
    cases = ["tests/conform.py", "tests/reference", "--engine"]
    return {
        "gpu tests": ["-m", "pytest", "-m", "gpu", "-q", "-rfE", "--tb=short", *marked],
        "cases on tuned": [*cases, "tuned"],
        "cases on reference": [*cases, "reference"],
    }


def run_all(runner: Runner, device: str) -> list[Result]:
    """Run the checks side by side, and then the benchmark with the machine to itself."""
    print("Running the gpu tests and the reference cases", flush=True)
    with ThreadPoolExecutor() as threads:
        started = [threads.submit(runner.run, *part, CHECKS_END) for part in checks().items()]
    print("Running the training benchmark", flush=True)
    benchmark = ["benchmarks/targets.py", "training", "--no-compile", "--rounds", "2"]
    timed = runner.run("benchmark", [*benchmark, "--device", device], BENCHMARK_END)
    return [*(part.result() for part in started), timed]


def report(results: list[Result], machine: str) -> None:
    """Print the benchmark's table and the end of each failure, and then a line for each part."""
    for result in results:
        if not result.passed or result.name == "benchmark":
            print(f"\n--- {result.name}", *result.lines[-SHOWN_LINES:], sep="\n")
    print(f"\nSummary: {machine}")
    for result in results:
        outcome = _speeds(result.lines) if result.name == "benchmark" else result.last_line
        print(f"  {result.name:20}{result.verdict:12}{result.seconds:4.0f} s  {outcome}")


def _speeds(table: list[str]) -> str:
    rows = [line for line in table if line.startswith("| training")]
    return f"{len(rows)} rows, of which {sum('MISSED' in row for row in rows)} miss their target"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", type=Path, help="for the whole output; by default a new folder")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses this script"
    )
    args = parser.parse_args()
    logs = args.logs or Path(tempfile.mkdtemp(prefix="netwright-gpu-check-"))
    logs.mkdir(parents=True, exist_ok=True)
    runner = Runner(args.device, logs)

    probe = runner.run("probe", ["-c", PROBE, args.device], PROBE_END)
    if not probe.passed:
        print(*probe.lines, f"Summary: nothing was checked (probe: {probe.verdict}).", sep="\n")
        return 2
    results = run_all(runner, args.device)
    report(results, probe.last_line)
    print(f"It took {runner.elapsed:.0f} s. The whole output is in {logs}.")
    return 0 if all(result.passed for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
