"""What a user waits for after an install: whole commands, timed from start to exit.

Python's bytecode is cached, as an install leaves it. The cache of compiled kernels, which is the
folder in NETWRIGHT_CACHE, starts empty.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from harness import OURS, Options, Timings, environment_with
from rows import Row, Target
from runtimes import RIVALS

_HERE = Path(__file__).resolve().parent
_DEMO_ROUNDS, _PREDICT_ROUNDS = 3, 9


class _Shell:
    """Runs Python commands, each in a new working folder, with one cache of bytecode."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._bytecode = {"PYTHONPYCACHEPREFIX": self.new_folder(), "PYTHONDONTWRITEBYTECODE": ""}

    def new_folder(self) -> str:
        return tempfile.mkdtemp(dir=self._folder)

    def python(self, arguments: Sequence[object], settings: Mapping[str, str]) -> float:
        """Return the milliseconds that a command takes."""
        command = [sys.executable, *map(str, arguments)]
        environment = environment_with({**self._bytecode, **settings})
        folder = self.new_folder()
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
        return 1000 * (time.perf_counter() - start)

    def netwright(self, arguments: Sequence[object], cache: str | None = None) -> float:
        """Return the milliseconds that netwright takes, by default with no kernel cached."""
        settings = {"NETWRIGHT_CACHE": cache or self.new_folder()}
        return self.python(["-m", "netwright", *arguments], settings)


def _compare(
    label: str, baseline: str, pair: Callable[[], tuple[float, float]], rounds: int, target: Target
) -> Row:
    """Make a row from rounds that each give netwright's time and then the baseline's."""
    ours, theirs = zip(*(pair() for _ in range(rounds)), strict=True)
    timings = Timings({OURS: list(ours), baseline: list(theirs)})
    times = timings.median(baseline), timings.median(OURS)
    return Row(label, baseline, timings.ratio(OURS, baseline), *times, target=target, is_cost=True)


def demo(options: Options) -> Iterator[Row]:
    """Compare the first `make demo`, which compiles its kernels, with the second."""
    if not options.wants("fashion"):
        return
    arguments = ["train", _HERE.parent / "examples" / "fashion.yaml"]
    with tempfile.TemporaryDirectory() as folder:
        shell = _Shell(folder)
        shell.netwright([*arguments, "--set", "solver.steps=2"])  # to cache the bytecode

        def pair() -> tuple[float, float]:
            cache = shell.new_folder()
            return shell.netwright(arguments, cache), shell.netwright(arguments, cache)

        rounds = min(options.rounds or _DEMO_ROUNDS, _DEMO_ROUNDS)
        yield _compare("the first demo", "the second", pair, rounds, Target(1.5, 1))


def predict(options: Options) -> Iterator[Row]:
    """Compare `predict` on one image with a script that does the same in OpenCV 4."""
    if not options.wants("yolo-fastest"):
        return
    darknet = options.corpus.resolve() / "darknet"
    config = darknet / "yolo-fastest" / "yolo-fastest-1.1.cfg"
    weights = config.with_suffix(".weights")
    image = darknet / "alexeyab" / "data" / "dog.jpg"
    script = [_HERE / "opencv_predict.py", config, weights, image]
    with tempfile.TemporaryDirectory() as folder:
        shell = _Shell(folder)

        def pair() -> tuple[float, float]:
            ours = shell.netwright(["predict", config, image, "--weights", weights])
            return ours, shell.python(script, {"PYTHONPATH": str(RIVALS)})

        pair()  # to cache the bytecode
        label = "predict from the shell, yolo-fastest"
        rounds = options.rounds or _PREDICT_ROUNDS
        yield _compare(label, "an OpenCV 4 script", pair, rounds, Target(6, 3))
