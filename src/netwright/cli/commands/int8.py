"""`convert --int8`."""

from pathlib import Path

from netwright.cli.output import Output
from netwright.cli.progress import Display, scores_text
from netwright.data.completion import has_dataset
from netwright.export.int8 import Int8
from netwright.export.int8_comparison import Comparison
from netwright.export.onnx import Export
from netwright.findings import note
from netwright.infer.evaluation import test_phase
from netwright.model.opening import Model

_WORST_LAYERS = 5


def convert_to_int8(
    output: Output, model: Model, export: Export, out: Path, *, verify: bool
) -> None:
    int8, job = Int8(export), model.job
    int8.write(out)
    output.results.update(files=[out], samples=int8.samples)
    output.say(f"Wrote {out}, calibrated on {int8.samples} samples")
    if not verify:
        return
    comparison = Comparison(int8)
    if any(map(has_dataset, job.data.test or job.data.val)):
        with Display(output) as display:
            before, after = comparison.scores(model.graph(test_phase(job)), display.measuring)
        output.results.update(float=before, int8=after)
        output.say(f"\nfloat  {scores_text(before)}\nint8   {scores_text(after)}")
    else:
        note("missing-data", "the job has no test data, so neither net is scored", job.at())
    speed, losses = comparison.speed_ratio(), comparison.losses()
    output.results.update(speed=speed, layers=[loss._asdict() for loss in losses])
    output.say(
        f"In ONNX Runtime on this machine it is {speed:.2f} times as fast, at a batch of 1.\n"
    )
    rows = [[name, f"{added:.2%}", f"{error:.2%}"] for name, error, added in losses[:_WORST_LAYERS]]
    output.table(["layers that lose most", ">error added", ">error of the output"], rows)
    output.say("\n--set layers.NAME.precision=fp32 keeps a layer in float.", "dim")
