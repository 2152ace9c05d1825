"""`convert`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from netwright.cli.bar import Status
from netwright.cli.opening import model_of, option_files
from netwright.cli.options import Common, Conversion, Images
from netwright.cli.output import Output
from netwright.findings import input_error, note
from netwright.model import input_files, saving
from netwright.model.footprint import Footprint
from netwright.model.memory import require_memory
from netwright.model.opening import Model, open_model, with_weights
from netwright.model.overwriting import require_writable
from netwright.model.subgraph import Subgraph, cut
from netwright.model.weights import InitialWeights

if TYPE_CHECKING:
    from netwright.export.onnx import Export


def convert(
    output: Output,
    path: Path,
    out: Path,
    weights: Sequence[Path] | None,
    how: Conversion,
    images: Images,
    common: Common,
) -> None:
    suffix, model = saving.suffix_of(out), model_of(path, common, weights, images=images)
    if suffix != saving.ONNX_SUFFIX and (how.preprocess or how.fixed or how.int8 or not how.nms):
        raise input_error(
            "bad-option", "--preprocess, --fixed, --int8 and --no-nms are for ONNX files"
        )
    if how.int8 and (how.inputs or how.outputs or how.fixed):
        raise input_error(
            "bad-option", "--int8 is for a whole net: no --inputs, --outputs or --fixed"
        )
    if how.one_bit and suffix not in (*saving.JOB_SUFFIXES, ".safetensors"):
        raise input_error("bad-option", "--one-bit is for .yaml and .safetensors files")
    has_weights = bool(model.job.weights) or suffix not in saving.JOB_SUFFIXES
    destinations = saving.destinations(model.job, out, has_weights=has_weights)
    read = [*input_files.config_files(model.job), *input_files.named_files(model.job)]
    require_writable(destinations, read + option_files(common, images), overwrite=how.overwrite)

    start, subgraph_of = (
        InitialWeights.of(model),
        Subgraph.exported if suffix == saving.ONNX_SUFFIX else Subgraph.of,
    )
    subgraph = subgraph_of(model.graph("test"), _names(how.inputs), _names(how.outputs))
    is_cut, files = bool(how.inputs or how.outputs), saving.files_of(out)
    if has_weights:
        start.require(
            start.fresh(
                subgraph.nodes if is_cut or suffix == saving.ONNX_SUFFIX else subgraph.graph.nodes
            )
        )
    else:
        files = files[:1]
        note(
            "missing-weights", "no weights were given, so the job is written alone", model.job.at()
        )
    if how.verify:
        require_memory(Footprint(subgraph.graph, subgraph.nodes), samples=1)

    if suffix == saving.ONNX_SUFFIX:
        from netwright.export.onnx import Export

        options = {"preprocess": how.preprocess, "suppress": how.nms, "fixed": how.fixed}
        export = Export(subgraph, start.arrays(), **options)
        if how.int8:
            from netwright.cli.commands.int8 import convert_to_int8

            convert_to_int8(output, model, export, out, verify=how.verify)
            return
        _write_export(output, export, out, verify=how.verify)
        return
    arrays = start.arrays() if has_weights else None
    written, kept = cut(subgraph, arrays) if is_cut else (model, arrays)
    saving.save(written, kept, out, one_bit=how.one_bit)
    _say_written(output, files)
    if how.verify:
        output.bar.show(Status("running both"))
        _say_verified(output, _verify_copy(subgraph, start, written, out))


def _say_written(output: Output, files: Sequence[Path]) -> None:
    output.results.update(files=files, relative_error=None)
    output.say(f"Wrote {' and '.join(map(str, files))}")


def _say_verified(output: Output, error: float) -> None:
    output.results["relative_error"] = error
    output.say(f"Both were run on the same inputs: the largest relative error is {error:.2g}")


def _names(given: list[str] | None) -> list[str]:
    return [name for names in given or () for name in names.split(",")]


def _write_export(output: Output, export: "Export", out: Path, *, verify: bool) -> None:
    if not verify:
        export.write(out)
        _say_written(output, [out])
        return
    from netwright.export.onnx_verification import write_verified  # it loads PyTorch

    output.bar.show(Status("running both"))
    error = write_verified(export, out)
    _say_written(output, [out])
    _say_verified(output, error)


def _verify_copy(subgraph: Subgraph, original: InitialWeights, written: Model, out: Path) -> float:
    """Read the written files back, and return the largest relative error of an output."""
    from netwright.export.verification import verify_copy  # it loads PyTorch

    same_job = with_weights(written.job, out).but(fine_tune=False)
    is_job = saving.suffix_of(out) in saving.JOB_SUFFIXES
    copy = open_model(out, "test") if is_job else Model(same_job, "test")
    start, proved = InitialWeights.of(copy), subgraph
    if start.shortfalls:  # a backbone: as far as it goes
        kept = [node for node in subgraph.nodes if node.params and not start.fresh([node])]
        proved = Subgraph.of(subgraph.graph, None, [node.outputs[0].name for node in kept])
    return verify_copy(proved, original.arrays(), copy.graph("test"), start.arrays(), out)
