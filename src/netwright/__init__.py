"""Train, check and run convolutional networks from a config file.

The names in `__all__` are the public interface; every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from netwright.diagnose.checker import check
    from netwright.engine.plugins import layer
    from netwright.export.conversion import convert
    from netwright.findings import Finding, InputError, TrainingFault
    from netwright.net import Net, load
    from netwright.train.trainer import Trainer

__all__ = [
    "Finding",
    "InputError",
    "Net",
    "Trainer",
    "TrainingFault",
    "check",
    "convert",
    "layer",
    "load",
]

# Imported on first use, so that the commands that need no PyTorch start at once.
_HOMES = {
    "Finding": "findings",
    "InputError": "findings",
    "Net": "net",
    "Trainer": "train.trainer",
    "TrainingFault": "findings",
    "check": "diagnose.checker",
    "convert": "export.conversion",
    "layer": "engine.plugins",
    "load": "net",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'netwright' has no attribute {name!r}")
    return getattr(importlib.import_module(f"netwright.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
