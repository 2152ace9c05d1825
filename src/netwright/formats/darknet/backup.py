"""The names under which Darknet saves weights as it trains, and when it does."""

from dataclasses import dataclass
from pathlib import Path

from netwright.formats.darknet.data_file import DataFile


@dataclass(frozen=True)
class Backup:
    """The folder, names and intervals of a training run's .weights files."""

    folder: Path
    stem: str
    numbered_every: int
    last_every: int

    @classmethod
    def of(cls, data: DataFile, cfg: Path, length: int, *, is_detector: bool) -> "Backup":
        """Return a run's backups, named after the cfg up to its first dot.

        For example, `yolo-1.1.cfg` gives `yolo-1_last.weights`.
        """
        usual = 10_000 if is_detector and length >= 10_000 else 1000
        stem = cfg.name.partition(".")[0]
        return cls(Path(data.backup), stem, data.saveweights or usual, data.savelast or 100)

    def file(self, tag: str) -> Path:
        """Return the path for a tag, which is `last`, `best`, `final` or a step."""
        return self.folder / f"{self.stem}_{tag}.weights"

    def due(self, step: int) -> list[str]:
        """Return the tags to save under after a step."""
        cadences = {str(step): self.numbered_every, "last": self.last_every}
        return [tag for tag, every in cadences.items() if step % every == 0]
