"""The overheads of data loading, of the training guard and of starting up."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from harness import NETS, Options, Row, in_subprocess
from training import random_batch
from twins import TWINS

import netwright
from netwright.data.datasets import images
from netwright.train.guard import Guard

_IMAGES, _BOXES = 96, 8


def _write_images(folder: Path, height: int, width: int) -> Path:
    """Write JPEG files about as detailed as photographs, each with a class and some boxes."""
    random = np.random.default_rng(0)
    lines = []
    for index in range(_IMAGES):
        coarse = random.integers(256, size=(height // 6, width // 6, 3), dtype=np.uint8)
        cv2.imwrite(str(folder / f"{index}.jpg"), cv2.resize(coarse, (width, height)))
        boxes = random.uniform((0, 0.2, 0.2, 0.1, 0.1), (80, 0.8, 0.8, 0.4, 0.4), (_BOXES, 5))
        np.savetxt(folder / f"{index}.txt", boxes, fmt=["%d"] + ["%.4f"] * 4)
        lines.append(f"{folder / str(index)}.jpg {index % 10}\n")
    (folder / "train.list").write_text("".join(lines))
    return folder / "train.list"


def _loading(job: Path, settings: dict[str, Any], rounds: int) -> tuple[float, float]:
    """Return the milliseconds per step from memory and from files.

    A turn is several steps, since each step prefetches the next one's batch.
    """
    images.CACHE_BYTES = 0  # as for a dataset that is too large to keep
    trainer = netwright.Trainer(job, settings=settings | {"solver.lr": 0}, device="cpu")
    train_step = trainer.train_step
    batch = train_step.provider.take(train_step.graph.sources, 0)
    batch = {value.name: np.ascontiguousarray(x.numpy()) for value, x in batch.items()}
    times: list[list[float]] = [[], []]
    for _ in range(rounds):
        for samples, inputs in zip(times, (batch, None), strict=True):
            trainer.step(inputs)
            start = time.perf_counter()
            trainer.step(inputs)
            trainer.step(inputs)
            samples.append(1000 * (time.perf_counter() - start) / 2)
    return statistics.median(times[0]), statistics.median(times[1])


def loading(options: Options) -> Iterator[Row]:
    """Compare training from JPEG files with training from memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data_source = {
            "source": _write_images(folder, 256, 256),
            "batch": 32,
            "shape": [3, 256, 256],
        }
        data_source |= {"crop": 227, "mean": 127, "std": 64, "augment": {"flip": True}}
        times = in_subprocess(
            _loading, NETS / "alexnet.yaml", {"data.train": data_source}, options.rounds
        )
        yield Row("training from JPEG files, alexnet", "from memory", *times, "ms", 1 / 1.15)

        _write_images(folder, 480, 640)
        settings = {"data.train.source": folder, "data.train.batch": 4}
        job = options.corpus / "darknet/alexeyab/cfg/yolov4-tiny.cfg"
        times = in_subprocess(_loading, job, settings, options.rounds)
        yield Row("training from JPEG files, yolov4-tiny", "from memory", *times, "ms", 1 / 1.15)


class _TimedGuard:
    """Stands in for a guard, and adds up the time in its methods."""

    def __init__(self, guard: Guard, now: Callable[[], float]) -> None:
        self._guard = guard
        self._now = now
        self.spent = 0.0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start = self._now()
            result = getattr(self._guard, name)(*arguments)
            self.spent += self._now() - start
            return result

        return timed


def _guarded(name: str, device: str, seconds: float) -> tuple[float, float]:
    """Return the mean step time without the guard's time and with it, rare work included."""

    def now() -> float:
        if device != "cpu":
            torch.cuda.synchronize()
        return 1000 * time.perf_counter()

    trainer = netwright.Trainer(NETS / f"{name}.yaml", settings={"solver.lr": 0}, device=device)
    train_step = trainer.train_step
    step = partial(trainer.step, random_batch(name))
    for _ in range(2):  # to warm up
        step()
    train_step.guard = guard = _TimedGuard(train_step.guard, now)
    start = now()
    count = 0
    while (total := now() - start) < 1000 * seconds:
        step()
        count += 1
    return (total - guard.spent) / count, total / count


def guard(options: Options) -> Iterator[Row]:
    """Measure the guard's share of a training step."""
    for name in filter(options.wants, TWINS):
        times = in_subprocess(_guarded, name, options.device, options.rounds)
        yield Row(f"the guard, {name}", "without it", *times, "ms", 1 / 1.02)


def starting(options: Options) -> Iterator[Row]:
    """Time commands from start to exit, with the bytecode cached as it is after an install."""
    model = options.corpus / "caffe/resnet/ResNet-152-deploy.prototxt"
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for label, arguments, limit in (
            ("--help", ["--help"], 500),
            ("show, ResNet-152", ["show", model], 1500),
        ):
            command = [sys.executable, "-m", "netwright", *arguments]
            times = []
            for _ in range(1 + options.rounds):
                start = time.perf_counter()
                subprocess.run(command, check=True, capture_output=True, env=environment)
                times.append(1000 * (time.perf_counter() - start))
            yield Row(label, "the limit", limit, statistics.median(times[1:]), "ms", 1)
