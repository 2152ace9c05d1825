"""What a dialect declares so that its files are recognised and read. `dialects` lists them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from netwright.formats.contents import Contents
from netwright.formats.stored import Layout, Stored
from netwright.spec.document import Section
from netwright.spec.job import Job
from netwright.spec.types import Arrays


@dataclass(frozen=True)
class JobText:
    """The decoded text of a job or a net, with what it takes to read the files that it includes."""

    text: str
    path: Path
    path_map: Mapping[str, str]
    included_texts: Mapping[Path, str]
    """Texts that stand in for the files at these resolved paths."""


@dataclass(frozen=True)
class JobReader:
    """How a dialect recognises a job or a net, and translates it to a native document."""

    recognises: Callable[[str], bool]
    read: Callable[[JobText], Section]
    suffixes: tuple[str, ...] = ()
    """A file that no dialect recognises is still read as this one if its name ends so."""


@dataclass(frozen=True)
class WeightsReader:
    """How a format of weights is recognised and read. Few formats need the optional functions."""

    recognises: Callable[[Contents], bool]
    read: Callable[[Contents, Layout], Stored]
    read_checkpoint: Callable[[Contents, Layout], Stored] | None = None
    """Takes the place of `read` when a run resumes from the file."""
    read_unshaped: Callable[[Contents, Job], Arrays] | None = None
    """Reads the tensors of a job whose shapes are not known."""
    with_stored_inputs: Callable[[Contents, Job], Job] | None = None
    """Turns the job's inputs that the file holds into learned tensors."""
