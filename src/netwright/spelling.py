"""Options and settings in messages, spelled as the caller would write them.

A message names Python's arguments, unless the command line is running.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_on_command_line = ContextVar("on_command_line", default=False)


@contextmanager
def on_command_line() -> Iterator[None]:
    """Have messages name the command line's flags."""
    token = _on_command_line.set(True)
    try:
        yield
    finally:
        _on_command_line.reset(token)


def spelled(*, flag: str, python: str) -> str:
    """Return the words for the caller, where the two differ by more than their form."""
    return flag if _on_command_line.get() else python


def option(name: str, value: object = None) -> str:
    """Spell an option: `--one-bit` or `one_bit=True`, and without a value `--out` or `out=`."""
    word = name.replace("_", "-")
    if value is None:
        return spelled(flag=f"--{word}", python=f"{name}=")
    flag = {True: f"--{word}", False: f"--no-{word}"}[value] if isinstance(value, bool) else None
    return spelled(flag=flag or f"--{word} {value}", python=f"{name}={value!r}")


def setting(key: str, value: object = None) -> str:
    """Spell a setting: `--set solver.lr=0.1` or `settings={"solver.lr": 0.1}`."""
    if value is None:
        return spelled(flag=f"--set {key}", python=f"settings[{json.dumps(key)}]")
    text = value if isinstance(value, str) else json.dumps(value)
    python = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
    return spelled(flag=f"--set {key}={text}", python=f"settings={{{json.dumps(key)}: {python}}}")
