"""Writing a net to a file of the kind that its suffix names."""

import re
from pathlib import Path

from netwright.data.statistics import read_values, write_mean
from netwright.formats.dialects import WEIGHT_WRITERS
from netwright.formats.files import all_or_none, exists
from netwright.formats.native import tensors, writer
from netwright.run.model import Model
from netwright.spec.feed import P
from netwright.spec.findings import Place, refusal, suggestion
from netwright.spec.job import Job
from netwright.spec.types import Arrays

JOB_SUFFIXES = (".yaml", ".yml")
ONNX_SUFFIX = ".onnx"


def suffix_of(path: Path) -> str:
    known = [*JOB_SUFFIXES, ONNX_SUFFIX, *WEIGHT_WRITERS]
    if suffix := next(filter(re.sub(r"\.\d+$", ".N", path.name).endswith, known), None):
        return suffix
    message = f"no format has the suffix '{path.suffix}'"
    raise refusal("unknown-format", message, Place(path), fix=suggestion("", known))


def files_of(path: Path) -> list[Path]:
    """The file, and the weights that go beside a job."""
    return [path, path.with_suffix(".safetensors")] if suffix_of(path) in JOB_SUFFIXES else [path]


def save(
    model: Model,
    arrays: Arrays | None,
    path: Path,
    weights_file: Path | None = None,
    *,
    one_bit: bool = False,
) -> None:
    """Write a job or weights. Without `arrays`, a job is written alone."""
    path, *beside = (file.absolute() for file in files_of(path))
    if one_bit and not beside:
        tensors.write_weights(path, arrays or {}, model.layout, one_bit=True)
        return
    if not beside:
        WEIGHT_WRITERS[suffix_of(path)](path, arrays or {}, model.layout)
        return
    job = model.job.but(weights=(), fine_tune=False)
    with all_or_none():
        if arrays:
            file = (weights_file or beside[0]).absolute()
            tensors.write_weights(file, arrays, model.layout, one_bit=one_bit)
            job = job.but(weights=(str(file),))
        writer.write(path, _with_own_statistics(job, path))


def _with_own_statistics(job: Job, path: Path) -> Job:
    """Copy mean and std files beside the job: a net gives other answers without them."""
    copies: dict[str, str] = {}

    def bundled(feed: P) -> P:
        for name in ("mean", "std"):
            file = getattr(feed, name)
            if isinstance(file, str) and exists(Path(file)):
                if file not in copies:
                    copy = path.with_suffix(f".{name}{len(copies) or ''}.npy")
                    write_mean(copy, read_values(Path(file)))
                    copies[file] = str(copy)
                feed = feed.but(**{name: copies[file]})
        return feed

    return job.with_feeds(bundled).but(preprocess=bundled(job.preprocess))
