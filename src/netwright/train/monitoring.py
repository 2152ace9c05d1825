"""The forms in which a caller can ask for the monitor, as settings of the job."""

from collections.abc import Mapping
from typing import Any

from netwright.diagnose.monitor import Statistic
from netwright.findings import Location, input_error, suggestion
from netwright.spelling import option

MonitorOption = int | str | Statistic | Mapping[str, Any] | None
_KEYS = "every", "pattern", "statistic"


def parse_monitor(monitor: MonitorOption) -> tuple[dict[str, Any], Statistic | None]:
    """Return the settings that `Trainer`'s `monitor` stands for, and its statistic."""
    if monitor is None:
        return {}, None
    if isinstance(monitor, str):
        return monitor_settings(monitor), None
    if not isinstance(monitor, Mapping):
        monitor = {"statistic" if callable(monitor) else "every": monitor}
    options = {"every": 1, **monitor}
    for key in options.keys() - _KEYS:
        message = f"the monitor has no option '{key}'"
        raise input_error("unknown-field", message, fix=suggestion(str(key), _KEYS))
    statistic: Any = options.pop("statistic", None)
    if statistic is not None and not callable(statistic):
        raise input_error("bad-value", f"the monitor's statistic is no function: {statistic!r:.60}")
    return {f"solver.monitor.{key}": value for key, value in options.items()}, statistic


def monitor_settings(text: str) -> dict[str, Any]:
    """Return the settings for `EVERY` or `EVERY:REGEX`."""
    every, _, pattern = text.partition(":")
    if not (every.isascii() and every.isdigit() and len(every) < 19):
        message = f"expected EVERY or EVERY:REGEX, as in 100:conv, not '{text}'"
        raise input_error("bad-option", message, Location(option("monitor")))
    return {"solver.monitor.every": int(every), "solver.monitor.pattern": pattern}
