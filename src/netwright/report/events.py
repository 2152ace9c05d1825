"""TensorBoard's event files."""

from collections.abc import Mapping
from pathlib import Path

from netwright.formats.files import writing
from netwright.spec.findings import refusal


class Events:
    """A new event file in the folder `path`. Its name ends in `suffix`."""

    def __init__(self, path: Path, suffix: str = "") -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            message = "TensorBoard events need tensorboardX, which is not installed"
            fix = "pip install 'netwright[tensorboard]'"
            raise refusal("missing-package", message, fix=fix) from None
        with writing(path):
            # Absolute, or a name such as `s3:` would be taken for a remote store.
            self._writer = SummaryWriter(str(path.absolute()), flush_secs=5, filename_suffix=suffix)

    def add(self, step: int, prefix: str, numbers: Mapping[str, float]) -> None:
        """Each number goes to the curve `prefix/name`."""
        for name, number in numbers.items():
            self._writer.add_scalar(f"{prefix}/{name}", number, step)

    def close(self) -> None:
        self._writer.close()
