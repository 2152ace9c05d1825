"""`convert`."""

from collections.abc import Sequence
from pathlib import Path

from netwright.cli.opening import model_of, require_apart
from netwright.cli.options import Common
from netwright.cli.output import Output
from netwright.run import saving
from netwright.run.model import Model, open_model, run_folder, with_weights
from netwright.run.weights import Start
from netwright.spec.findings import note


def convert(
    output: Output,
    path: Path,
    out: Path,
    weights: Sequence[Path] | None,
    verify: bool,
    common: Common,
) -> None:
    files, model = saving.files_of(out), model_of(path, common, weights)
    start, is_job = Start.of(model), out.suffix in saving.JOB_SUFFIXES
    has_weights = bool(model.job.weights) or not is_job
    if has_weights:
        start.require(start.fresh(model.graph("test").nodes))
    else:
        files = files[:1]
        note(
            "missing-weights", "no weights were given, so the job is written alone", model.job.at()
        )
    source = folder.job if (folder := run_folder(path)) else path
    require_apart(files, [source, *map(Path, model.job.weights)])

    saving.save(model, start.arrays() if has_weights else None, out)
    output.results.update(files=files, error=None)
    output.say(f"Wrote {' and '.join(map(str, files))}")
    if verify:
        same_job = with_weights(model.job, out).but(fine_tune=False)
        copy = open_model(out, "test") if is_job else Model(same_job, ["test"])
        output.results["error"] = error = _proved(start, Start.of(copy), out, common)
        output.say(f"Both were run on the same inputs: the relative error is {error:.2g}")


def _proved(original: Start, copy: Start, out: Path, common: Common) -> float:
    # Imported here, so that --no-verify needs no PyTorch.
    from netwright.run.net import Net, start_engine
    from netwright.run.proof import prove

    first, second = (
        Net(start.model, start_engine(start, common.engine, common.device), "test")
        for start in (original, copy)
    )
    return prove(original.model.graph("test"), first, second, out)
