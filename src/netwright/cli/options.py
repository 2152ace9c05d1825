"""The options that several commands share."""

import copy
import functools
import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from typer import Option

from netwright.cli.bar import Status
from netwright.cli.output import Output
from netwright.cli.results import Result
from netwright.findings import Location, input_error


def _count(least: int, help: str) -> Any:
    return Option(min=least, metavar="N", help=help)


Command = Callable[..., Result | None]
Weights = Annotated[
    list[Path] | None,
    Option(
        "--weights",
        metavar="FILE",
        help="A weights file of any dialect, or a run folder. If repeated, later ones win.",
    ),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace files that are no earlier output of this kind.")
]
Steps = Annotated[int | None, _count(0, "The step to stop at. The schedule is unchanged.")]
Phase = Annotated[
    Literal["train", "val", "test"] | None,
    Option(help="Which of the job's nets. By default the training net, if it has training data."),
]


def _common(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Common options", **details)


@dataclass(frozen=True)
class Common:
    changes: Annotated[
        list[str] | None,
        _common("--set", metavar="KEY=VALUE", help="Change a field of the job: solver.lr=0.1."),
    ] = None
    maps: Annotated[
        list[str] | None,
        _common("--map", metavar="OLD=NEW", help="Replace the start of the job's paths."),
    ] = None
    data: Annotated[
        Path | None, _common(metavar="FILE", help="Darknet's .data file: lists and class names.")
    ] = None
    shape: Annotated[
        list[str] | None,
        _common(metavar="NAME=SHAPE", help="The shape of an input: data=1x3x224x224."),
    ] = None
    plugin: Annotated[
        list[Path] | None, _common(metavar="FILE.py", help="Load your own layers from a file.")
    ] = None
    engine: Annotated[
        Literal["auto", "tuned", "reference", "onnxruntime"],
        _common(
            metavar="NAME",
            help="auto, tuned, reference (the plain formulas) or onnxruntime (inference only).",
        ),
    ] = "auto"
    device: Annotated[str, _common(help="auto, cpu, cuda or cuda:N.")] = "auto"
    threads: Annotated[
        int | None, _common(min=1, max=4096, metavar="N", help="CPU threads to use.")
    ] = None
    json: Annotated[
        bool, _common("--json", help="Print one JSON object, and all else to standard error.")
    ] = False

    @property
    def path_map(self) -> dict[str, str]:
        pairs = _pairs("--map", self.maps)
        return {old: str(Path(new).expanduser().absolute()) for old, new in pairs.items()}

    @property
    def settings(self) -> dict[str, Any]:
        changes = {key: _value(key, text) for key, text in _pairs("--set", self.changes).items()}
        changes = ({"data": str(self.data.absolute())} if self.data else {}) | changes
        return changes | ({"path_map": self.path_map} if self.maps else {})

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            name: sizes("--shape", text) for name, text in _pairs("--shape", self.shape).items()
        }

    def load_plugins(self) -> None:
        if self.plugin:
            from netwright.engine.plugins import import_plugin

            for path in self.plugin:
                import_plugin(path)

    def set_threads(self) -> None:
        if self.threads:
            import torch

            torch.set_num_threads(self.threads)


@dataclass(frozen=True)
class Run:
    weights: Weights = None
    fine_tune: Annotated[
        bool,
        Option(
            "--fine-tune",
            help="With --weights: count steps from 0, and start layers afresh that changed size.",
        ),
    ] = False
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run folder. By default a new one in runs/.")
    ] = None
    steps: Steps = None
    resume: Annotated[bool, Option("--resume", help="Go on from RUN's last checkpoint.")] = False
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the run in RUN, and the files of write layers.")
    ] = False
    seed: Annotated[int | None, _count(0, "Short for --set solver.seed=N.")] = None
    workers: Annotated[
        int | None, _count(1, "Processes that share each batch, with one worker's result.")
    ] = None
    restarts: Annotated[
        int | None, _count(0, "How often to resume by itself after a worker has died.")
    ] = None
    precision: Annotated[
        Literal["fp32", "tf32", "fp16", "bf16"] | None,
        Option(help="Train in TF32 on a GPU, or in mixed precision."),
    ] = None
    on_fault: Annotated[
        Literal["stop", "skip", "rollback"] | None,
        Option(help="What to do about a step that is not finite, or explodes."),
    ] = None
    monitor: Annotated[
        str | None,
        Option(
            metavar="EVERY[:REGEX]",
            help="Every so many steps, record statistics of the layers that match: 100:conv.",
        ),
    ] = None
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Also write TensorBoard's events.")
    ] = False


@dataclass(frozen=True)
class DatasetOptions:
    """How to read a store that no job describes."""

    size: Annotated[
        str | None,
        Option(metavar="[Cx]HxW", help="Resize images to this. By default, the first one's size."),
    ] = None
    resize: Annotated[
        Literal["stretch", "fill"], Option(help="fill keeps the aspect and cuts off the rest.")
    ] = "stretch"
    bgr: Annotated[
        bool | None,
        Option("--bgr/--rgb", help="By default BGR for Caffe's formats, otherwise RGB."),
    ] = None
    labels: Annotated[Path | None, Option(help="The labels of an IDX or .npy source.")] = None
    root: Annotated[Path | None, Option(help="The folder that a list's paths start from.")] = None


def _images(*names: str, **details: Any) -> Any:
    return Option(*names, rich_help_panel="Images, in place of what the model states", **details)


@dataclass(frozen=True)
class Images:
    mean: Annotated[
        str | None,
        _images(help="To subtract: 104,117,123 in the net's channel order, or a file."),
    ] = None
    scale: Annotated[
        str | None, _images(help="To multiply by after that, as in 0.017 or 1/255.")
    ] = None
    bgr: Annotated[bool | None, _images("--bgr/--rgb", help="The net's channel order.")] = None
    size: Annotated[str | None, _images(metavar="HxW", help="The size that the net gets.")] = None
    like: Annotated[
        Path | None,
        _images(metavar="JOB", help="Take mean, scale and channel order from a training file."),
    ] = None
    names: Annotated[
        Path | None, _images(metavar="FILE", help="The name of each class, a line each.")
    ] = None


@dataclass(frozen=True)
class Answers:
    top: Annotated[int, _count(1, "How many classes to give for each image.")] = 5
    threshold: Annotated[float, Option(help="The least score of a box.")] = 0.25
    draw: Annotated[bool, Option(help="Draw the boxes on copies of the images.")] = True
    out: Annotated[Path, Option(help="The folder for those copies.")] = Path("predictions")
    overwrite: Overwrite = False


@dataclass(frozen=True)
class Conversion:
    inputs: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Start the net at these values.")
    ] = None
    outputs: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="End the net at these values.")
    ] = None
    preprocess: Annotated[
        bool, Option("--preprocess", help="ONNX: take RGB from 0 to 255, and normalise within.")
    ] = False
    nms: Annotated[bool, Option(help="ONNX: include a detector's non-maximum suppression.")] = True
    fixed: Annotated[bool, Option("--fixed", help="ONNX: fix the batch and the image size.")] = (
        False
    )
    int8: Annotated[
        bool, Option("--int8", help="ONNX: quantise, calibrating on the job's own data.")
    ] = False
    one_bit: Annotated[
        bool, Option("--one-bit", help="Store 1-bit layers' weights as bits, for inference.")
    ] = False
    verify: Annotated[bool, Option(help="Run both, and compare their outputs.")] = True
    overwrite: Overwrite = False


def caffe_flag(name: str, help: str, **details: Any) -> Any:
    """Caffe takes one dash or two."""
    return Option(f"--{name}", f"-{name}", help=help, **details)


@dataclass(frozen=True)
class CaffeFlags:
    weights: Annotated[str, caffe_flag("weights", "Weights files, with commas between.")] = ""
    gpu: Annotated[str, caffe_flag("gpu", "Device numbers, or all. Each trains on a batch.")] = ""
    level: Annotated[int, caffe_flag("level", "The net's level.")] = 0
    stage: Annotated[str, caffe_flag("stage", "The net's stages, with commas between.")] = ""


def sizes(option: str, text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+([x,]\d+)*", text):
        message = f"expected sizes such as 3x224x224, not '{text}'"
        raise input_error("bad-option", message, Location(option))
    return tuple(map(int, re.split("[x,]", text)))


def image_size(text: str) -> tuple[int, int]:
    if len(size := sizes("--size", text)) > 2 or not all(size):
        raise input_error("bad-option", f"expected SIDE or HxW, not '{text}'", Location("--size"))
    return size[0], size[-1]


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    pairs = {}
    for text in given or ():
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise input_error("bad-option", f"expected NAME=VALUE, not '{text}'", Location(option))
        pairs[key] = value
    return pairs


def _value(key: str, text: str) -> Any:
    """A number, a list or a mapping as in YAML. Other text, such as a path, stays as it is."""
    from netwright.formats.native import yaml

    is_yaml = re.fullmatch(r"""[-+]?[\w.][\w.+-]*|[\[{"'].*""", text, re.DOTALL)
    return yaml.parse(text, f"--set {key}") if is_yaml else text


def with_groups(
    command: Command, doing: str = "", hidden: Collection[str] = (), **chosen: type
) -> Command:
    """Show Typer the fields of a command's dataclass parameters, and pass it the Output.

    `doing` is shown in a terminal meanwhile. The `hidden` fields do not concern the command, and
    are left out of its help. `chosen` has the class of a parameter that may be of several.
    """
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = chosen | {
        name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)
    }
    keyword = inspect.Parameter.KEYWORD_ONLY
    shown = [inspect.Parameter("context", keyword, annotation=typer.Context)]
    shown += [p.replace(kind=keyword) for n, p in own.items() if n not in {*groups, "output"}]
    for group in groups.values():
        shown += [p.replace(kind=keyword) for p in inspect.signature(group).parameters.values()]
    shown = [_hidden(parameter) if parameter.name in hidden else parameter for parameter in shown]

    @functools.wraps(command)
    def run(context: typer.Context, **values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in fields(group)})
        output = context.ensure_object(Output)
        with output.bar.showing(Status(doing) if doing else None):
            values["common"].set_threads()
            values["common"].load_plugins()
            output.result = command(output=output, **values) or output.result

    run.__signature__ = inspect.Signature(shown)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return run


def _hidden(parameter: inspect.Parameter) -> inspect.Parameter:
    kind, option = get_args(parameter.annotation)
    (option := copy.copy(option)).hidden = True
    return parameter.replace(annotation=Annotated[kind, option])
