"""The snapshots that a solver file asks for: a caffemodel and a solverstate each."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from netwright.findings import Location, input_error
from netwright.formats.caffe import caffemodel, reader, solverstate
from netwright.formats.proto import text_format
from netwright.formats.stored import Layout
from netwright.io.files import all_or_none, read_job_text
from netwright.io.paths import Finder
from netwright.spec.types import Arrays


@dataclass(frozen=True)
class Snapshots:
    """Where, and in which format, a solver file wants its snapshots."""

    prefix: str
    is_hdf5: bool
    at_end: bool
    rate_changes: tuple[int, ...]
    """The solver's `stepvalue`s. A state records how many of them are past."""

    @classmethod
    def of(cls, solver: Path, path_map: Mapping[str, str]) -> "Snapshots":
        """Read a solver's options. If its prefix is empty or a folder, its own name is used."""
        entries = text_format.parse(read_job_text(solver), solver)
        if any(entry.name in ("layer", "layers") for entry in entries):
            message = "it is a net, where a solver is needed"
            raise input_error("unknown-format", message, Location(solver))
        conf = reader.parse_solver(entries, solver)
        prefix = Finder(path_map).mapped(conf["snapshot_prefix"]) or str(solver.with_suffix(""))
        prefix = str(Path(prefix, solver.stem)) if Path(prefix).is_dir() else prefix
        steps = conf["stepvalue"] if conf["lr_policy"] == "multistep" else ()
        return cls(
            prefix, conf["snapshot_format"] == "HDF5", conf["snapshot_after_train"], tuple(steps)
        )

    def require_writable(self, layout: Layout) -> None:
        """Refuse before the first step what the first snapshot would."""
        if self.is_hdf5:
            caffemodel.require_hdf5_names(layout)

    def write(self, step: int, arrays: Arrays, history: list[Arrays], layout: Layout) -> list[Path]:
        """Write the weights and the state of a step, both or neither, and return their paths."""
        stem = f"{self.prefix}_iter_{step}"
        suffix = ".h5" * self.is_hdf5
        weights, state = Path(f"{stem}.caffemodel{suffix}"), Path(f"{stem}.solverstate{suffix}")
        past = sum(change < step for change in self.rate_changes)
        with all_or_none():
            caffemodel.write(weights, arrays, layout, "hdf5" if self.is_hdf5 else "current")
            solverstate.write(state, weights, step, history, layout, past)
        return [weights, state]
