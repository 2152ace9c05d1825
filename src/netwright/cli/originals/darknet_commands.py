"""The grammar of `darknet`: Darknet's own arguments, and its flags with their one dash."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from netwright.cli.options import Command, Common, Steps, with_groups
from netwright.cli.output import Output
from netwright.findings import Location, input_error, suggestion

darknet_app = typer.Typer(no_args_is_help=True, help="Darknet's own command line.")
detector_app = typer.Typer(no_args_is_help=True, help="Train, run and score a detector.")
darknet_app.add_typer(detector_app, name="detector")
classifier_app = typer.Typer(no_args_is_help=True, help="Train, run and score a classifier.")
darknet_app.add_typer(classifier_app, name="classifier")

DataPath = Annotated[Path, Argument(metavar="DATA", help="The .data file.")]
Cfg = Annotated[Path, Argument(metavar="CFG", help="The .cfg file.")]
Trained = Annotated[Path, Argument(metavar="WEIGHTS", help="The .weights file.")]
Starting = Annotated[
    Path | None, Argument(metavar="WEIGHTS", help="A backbone, or a backup to go on from.")
]
Image = Annotated[
    str | None,
    Argument(metavar="IMAGE", help="By default, each line of standard input names one."),
]


def _unheeded(name: str) -> Any:
    return Option(name, hidden=True)


@dataclass(frozen=True)
class Flags:
    """As in Darknet, a command takes all flags of its family, and heeds those that concern it."""

    clear: Annotated[
        bool, Option("-clear", "--fine-tune", help="train: ignore the weights' counter.")
    ] = False
    gpu: Annotated[int | None, Option("-i", help="The GPU's number; -1 is the CPU.")] = None
    gpus: Annotated[str, Option("-gpus", help="Numbers, as in 0,1. Each trains on a batch.")] = ""
    nogpu: Annotated[bool, Option("-nogpu", help="Use the CPU.")] = False
    dont_show: Annotated[bool, Option("-dont_show", help="No window ever opens.")] = False
    show: Annotated[bool, _unheeded("-show")] = False
    show_imgs: Annotated[bool, _unheeded("-show_imgs")] = False
    mjpeg_port: Annotated[int | None, _unheeded("-mjpeg_port")] = None
    chart: Annotated[str | None, _unheeded("-chart")] = None


@dataclass(frozen=True)
class DetectorFlags(Flags):
    measure: Annotated[
        bool, Option("-map", help="train: measure mAP as it goes, and keep the best weights.")
    ] = False
    epochs: Annotated[
        int, Option("-mAP_epochs", min=0, help="train: the epochs between two such times.")
    ] = 4
    thresh: Annotated[
        float, Option("-thresh", min=0, max=1, help="The score above which a box counts.")
    ] = 0.25
    iou_thresh: Annotated[
        float, Option("-iou_thresh", min=0, max=1, help="The overlap above which a box is right.")
    ] = 0.5
    points: Annotated[
        int, Option("-points", min=0, help="AP from this many recalls; 0 takes the whole area.")
    ] = 0
    letter_box: Annotated[
        bool, Option("-letter_box", help="test: keep the image's aspect, and pad it.")
    ] = False
    ext_output: Annotated[bool, Option("-ext_output", help="test: print the boxes too.")] = False
    out: Annotated[Path | None, Option("-out", help="test: write the boxes as JSON.")] = None
    save_labels: Annotated[
        bool, Option("-save_labels", help="test: write label files for images without one.")
    ] = False


@dataclass(frozen=True)
class ClassifierFlags(Flags):
    measure: Annotated[bool, Option("-topk", help="train: measure accuracy as it goes.")] = False
    top: Annotated[
        int, Option("-t", min=0, help="predict: how many classes. By default, the .data's top.")
    ] = 0


class _Command(TyperCommand):
    """Names a flag that it lacks, which would otherwise be read as a row of one-letter flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        names = (name for param in self.get_params(ctx) for name in param.opts)
        known = [name for name in names if re.match(r"-\w", name)]
        for flag in (each.partition("=")[0] for each in args if re.match("-[a-zA-Z]", each)):
            if flag not in known:
                fix = suggestion(flag, known) or f"see `{ctx.command_path} --help`"
                message = f"`{ctx.command_path}` does not have this flag"
                raise input_error("bad-option", message, Location(flag), fix=fix)
        return super().parse_args(ctx, args)


def _command(group: typer.Typer, name: str, **details: Any) -> Callable[[Command], Command]:
    def register(function: Command) -> Command:
        group.command(name, cls=_Command)(with_groups(function, **details))
        return function

    return register


@_command(detector_app, "train", flags=DetectorFlags)
@_command(classifier_app, "train", flags=ClassifierFlags)
def train(
    output: Output,
    flags: DetectorFlags | ClassifierFlags,
    common: Common,
    data_file: DataPath,
    cfg: Cfg,
    weights: Starting = None,
    steps: Steps = None,
) -> None:
    """Train, and leave weights in the .data file's backup folder under Darknet's names."""
    from netwright.cli.originals.darknet_train import train

    train(output, data_file, cfg, weights, steps, flags, common)


@_command(detector_app, "test")
def detector_test(
    output: Output,
    flags: DetectorFlags,
    common: Common,
    data_file: DataPath,
    cfg: Cfg,
    weights: Trained,
    image: Image = None,
) -> None:
    """Print the boxes of images, and draw them in predictions.jpg."""
    from netwright.cli.originals.darknet_predict import detect

    detect(output, data_file, cfg, weights, image, flags, common)


@_command(detector_app, "map")
def detector_map(
    output: Output,
    flags: DetectorFlags,
    common: Common,
    data_file: DataPath,
    cfg: Cfg,
    weights: Trained,
) -> None:
    """Measure mAP on the .data file's valid list."""
    from netwright.cli.originals.darknet import measure_map

    measure_map(output, data_file, cfg, weights, flags, common)


@_command(detector_app, "calc_anchors")
def detector_calc_anchors(
    output: Output,
    flags: Flags,
    common: Common,
    data_file: DataPath,
    width: Annotated[int, Option("-width", min=1, help="Of the net's input.")],
    height: Annotated[int, Option("-height", min=1, help="Of the net's input.")],
    count: Annotated[
        int, Option("-num_of_clusters", min=1, max=1000, help="How many anchors.")
    ] = 5,
) -> None:
    """Fit anchors to the boxes of the train list, and write anchors.txt."""
    from netwright.cli.originals.darknet import calc_anchors

    calc_anchors(output, data_file, count, width, height, common)


@_command(classifier_app, "predict")
def classifier_predict(
    output: Output,
    flags: ClassifierFlags,
    common: Common,
    data_file: DataPath,
    cfg: Cfg,
    weights: Trained,
    image: Image = None,
) -> None:
    """Print the best classes of images."""
    from netwright.cli.originals.darknet_predict import classify

    classify(output, data_file, cfg, weights, image, flags, common)


@_command(classifier_app, "valid")
def classifier_valid(
    output: Output,
    flags: ClassifierFlags,
    common: Common,
    data_file: DataPath,
    cfg: Cfg,
    weights: Trained,
) -> None:
    """Measure top-1 and top-k accuracy on the .data file's valid list."""
    from netwright.cli.originals.darknet import measure_accuracy

    measure_accuracy(output, data_file, cfg, weights, flags, common)
