"""Darknet's flags, with their one dash."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option


def _ignored(name: str) -> Any:
    return Option(name, hidden=True)


@dataclass(frozen=True)
class Flags:
    """The flags that Darknet's detector and classifier commands share.

    As in Darknet, every command accepts all of them, and ignores those that do not concern it.
    """

    clear: Annotated[
        bool, Option("-clear", "--fine-tune", help="train: ignore the weights' counter.")
    ] = False
    gpu: Annotated[int | None, Option("-i", help="The GPU's number; -1 is the CPU.")] = None
    gpus: Annotated[str, Option("-gpus", help="Numbers, as in 0,1. Each trains on a batch.")] = ""
    nogpu: Annotated[bool, Option("-nogpu", help="Use the CPU.")] = False
    dont_show: Annotated[bool, Option("-dont_show", help="No window ever opens.")] = False
    show: Annotated[bool, _ignored("-show")] = False
    show_imgs: Annotated[bool, _ignored("-show_imgs")] = False
    mjpeg_port: Annotated[int | None, _ignored("-mjpeg_port")] = None
    chart: Annotated[str | None, _ignored("-chart")] = None

    @property
    def wants_cpu(self) -> bool:
        return self.nogpu or (self.gpu or 0) < 0

    @property
    def named_gpus(self) -> str:
        """The numbers of the GPUs that `-gpus` or `-i` asks for, as they were typed."""
        return "" if self.wants_cpu else self.gpus or ("" if self.gpu is None else str(self.gpu))


@dataclass(frozen=True)
class DetectorFlags(Flags):
    """The flags of `darknet detector`."""

    measure: Annotated[
        bool, Option("-map", help="train: measure mAP as it goes, and keep the best weights.")
    ] = False
    epochs: Annotated[
        int, Option("-mAP_epochs", min=0, help="train: the epochs between two measurements.")
    ] = 4
    thresh: Annotated[
        float, Option("-thresh", min=0, max=1, help="The score above which a box counts.")
    ] = 0.25
    iou_thresh: Annotated[
        float, Option("-iou_thresh", min=0, max=1, help="The IoU above which a box is right.")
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
    """The flags of `darknet classifier`."""

    measure: Annotated[bool, Option("-topk", help="train: measure accuracy as it goes.")] = False
    top: Annotated[
        int, Option("-t", min=0, help="predict: how many classes. By default, the .data's top.")
    ] = 0
