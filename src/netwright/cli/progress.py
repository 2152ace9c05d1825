"""A run as it goes: a bar in a terminal, and a line now and then in a log."""

import re
import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta

from netwright.cli.bar import Status
from netwright.cli.output import Output
from netwright.diagnose.monitor import Row
from netwright.infer.evaluation import Measurement
from netwright.report.logs import tensor_label
from netwright.spec.types import Phase
from netwright.train.loop import Listener

_RECENT_STEPS = 50
_COLUMNS = (
    ("mean |x|", ("output", "weight"), "mean_abs"),
    ("max |x|", ("output", "weight"), "max_abs"),
    ("zeros", ("output", "weight"), "zeros"),
    ("mean |gradient|", ("output_gradient", "gradient"), "mean_abs"),
    ("update/weight", ("update",), "ratio"),
)


class Display(Listener):
    def __init__(self, output: Output, images_per_step: int = 0) -> None:
        self._output, self._images = output, images_per_step
        self._bar = output.bar
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_STEPS)
        self._first, self._stop, self._last = 0, 0, time.monotonic()

    def __enter__(self) -> "Display":
        self._bar.show(Status("starting"))
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.show(None)

    def started(self, step: int, stop: int) -> None:
        self._first, self._stop, self._last = step, stop, time.monotonic()
        self._bar.show(Status("the first step, which may have kernels to compile"))

    def stepped(self, step: int, loss: float) -> None:
        now = time.monotonic()
        self._recent.append((now - self._last, loss))
        self._last = now
        if step == self._first + 2:  # the first step says little of the time that is left
            self._recent.popleft()
        line = self._line(step, sum(loss for _, loss in self._recent) / len(self._recent))
        self._bar.show(Status(line, step, self._stop))

    def logged(self, step: int, loss: float, rate: float) -> None:
        if not self._bar.can_show and self._recent:
            self._output.say(self._line(step, loss))

    def measuring(self, phase: Phase, done: int, records: int) -> None:
        self._bar.show(Status(f"{phase}: {done:,}/{records:,} images", done, records))

    def measured(self, step: int, phase: Phase, result: Measurement) -> None:
        self._output.say(f"step {step:,}  {phase}  {scores_text(result.scores)}")
        self.restart_clock()

    def monitored(self, rows: Sequence[Row]) -> None:
        """A line for each tensor, with its gradient and its update beside it."""
        tensors: dict[tuple[str, str], dict[str, str]] = {}
        for row in rows:
            cells = tensors.setdefault((row["layer"], row["name"]), {})
            for head, kinds, field in _COLUMNS:
                if row["kind"] in kinds and field in row:
                    number = row.get(field)
                    cells[head] = "-" if number is None else f"{number:.3g}"
        heads = [h for h, *_ in _COLUMNS if any(h in cells for cells in tensors.values())]
        self._output.table(
            [f"step {rows[0]['step']:,}", *(f">{head}" for head in heads)],
            (
                [tensor_label(*names), *(cells.get(head, "") for head in heads)]
                for names, cells in tensors.items()
            ),
        )
        self.restart_clock()

    def saved(self, step: int) -> None:
        self.restart_clock()

    def restart_clock(self) -> None:
        """Keep what was no training step out of the speed."""
        self._last = time.monotonic()

    def _line(self, step: int, loss: float) -> str:
        seconds = sum(duration for duration, _ in self._recent) / len(self._recent) or 1e-9
        left = timedelta(seconds=round(min((self._stop - step) * seconds, 1e12)))
        speed = f"{self._images / seconds:,.0f} images/s"
        return f"step {step:,}/{self._stop:,}  loss {loss:.4f}  {speed}  {left} left"


def scores_text(scores: Mapping[str, float]) -> str:
    shares = {name for name in scores if re.fullmatch(r"accuracy|top\d+|map", name)}
    parts = (f"{n} {x:.2%}" if n in shares else f"{n} {x:.4f}" for n, x in scores.items())
    return "  ".join(parts)
