"""Where a net's data comes from, and what is done to it on the way in."""

from typing import Annotated, ClassVar, Literal, Self, TypeVar

from pydantic import Field, model_validator

from netwright.spec.document import Spec
from netwright.spec.types import (
    Count,
    Fraction,
    Many,
    Natural,
    Pair,
    Phase,
    Positive,
    Shape,
    either,
    shape_text,
)

Statistic = Annotated[
    float | tuple[float, ...] | str, either("a number, a number per channel, or a file")
]
ValueRange = tuple[float, float]
DatasetFormat = Literal[
    "auto", "folder", "list", "idx", "csv", "numpy", "kvfile", "lmdb", "leveldb", "hdf5", "recordio"
]


class Augment(Spec):
    """Random changes, drawn for each image. Edges that a shift uncovers are repeated."""

    flip: bool = False
    """Mirror left to right half of the time."""
    shift: Natural = 0
    """Move by up to this many pixels along each axis: padding, then a random crop."""
    zoom: Annotated[float, Field(ge=1)] = 1.0
    """Enlarge a random part by a factor between 1 and this."""
    brightness: Fraction = 0.0
    """Multiply all values by a factor within 1 ± this."""
    contrast: Fraction = 0.0
    """Scale the distance from the image's mean by a factor within 1 ± this."""
    saturation: Fraction = 0.0
    """Scale the distance from grey by a factor within 1 ± this."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Turn the colours by up to this share of a full circle."""
    hsv: tuple[Fraction, Positive, Positive] | None = None
    """Darknet's hue, saturation and exposure: the hue turns by up to the first share of a circle,
    and the other two change by up to their factor or its inverse."""
    jitter: Fraction = 0.0
    """Move each edge of the image in or out by up to this share of its size."""
    rescale: Positive = 1.0
    """Zoom in or out by up to this factor. Darknet's `resize`."""
    short_side: tuple[Count, Count] | None = None
    """Scale the image's short side to a length in this range, and cut the input from a random
    place. Darknet's `min_crop` and `max_crop`. Not for boxes."""
    aspect: Positive = 1.0
    """Change the aspect by up to this factor or its inverse. Not for boxes."""
    angle: Annotated[float, Field(ge=0)] = 0.0
    """Rotate by up to this many degrees either way. Not for boxes."""
    mosaic: bool = False
    """Half of the samples are four images that meet at a random point."""
    mosaic_bound: bool = False
    """Cut a mosaic's boxes to their own quarter, and not only to the whole input."""
    mixup: bool = False
    """Half of the samples are the average of two images."""
    cutmix: bool = False
    """Half of the samples have a rectangle of another image pasted in. Not for boxes."""
    blur: Natural = 0
    """Blur some images with a kernel of this size, or only around their boxes. 1 is Darknet's
    usual blur."""
    noise: Natural = 0
    """Add Gaussian noise of this deviation, out of 255, to half of the images."""
    sizes: Positive = 1.0
    """Every 10 updates, scale the net's input by up to this factor or its inverse. Darknet's
    `random`, where 1 stands for 1.4."""
    size_step: Count = 32
    """Random sizes are multiples of this."""


class Decoding(Spec):
    """How transparency and values of more than 8 bits in image files become values up to 255."""

    background: Annotated[float, Field(ge=0, le=255)] = 255.0
    """The shade of grey that shows through transparent pixels."""
    integer_range: ValueRange | None = None
    """The values that become 0 and 255 in images of 16- or 32-bit integers. By default, 0 and
    65535. Nothing is rounded or clipped."""
    float_range: ValueRange | None = None
    """The same for images of floats. By default, 0 and 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for low, high in filter(None, (self.integer_range, self.float_range)):
            if low >= high:
                raise ValueError(f"has a range from {low:g} to {high:g}, which should rise")
        return self


class Preprocess(Spec):
    """What is done to a record. Each value reaches the net as `(x - mean) / std`."""

    path_fields: ClassVar[tuple[str, ...]] = ("mean", "std")

    shape: Many[Count] | None = None
    """Of one record, channels first. Images are resized to it. By default, the first record's."""
    resize: Literal["stretch", "fill", "letterbox", "none"] = "stretch"
    """How an image gets that shape: `fill` keeps its aspect and cuts off what overhangs, and
    `letterbox` keeps it and pads with middle grey. With `none` a store's images keep their own
    sizes, which `crop` has to make equal."""
    interpolation: Literal["centres", "corners"] = "centres"
    """What bilinear resizing aligns. `centres` of pixels is OpenCV's rule. `corners` is Darknet's
    at inference, which does not round to bytes either."""
    channels: Literal[1, 3] | None = None
    """Make images grey or coloured, where `shape` is left to the data."""
    channel_order: Literal["rgb", "bgr"] = "rgb"
    """The order in which the net gets the channels of an image file."""
    decoding: Decoding | None = None
    """Without it, image files are decoded as Caffe, Darknet and MXNet decode them: transparency is
    dropped, 16 bits are cut to their upper 8, and floats are refused."""
    mean: Statistic = 0.0
    """A number, one per channel, or a file from `netwright data mean`. Pixels run to 255."""
    std: Statistic = 1.0
    """In the same forms as `mean`."""
    crop: Pair[Count] | None = None
    """Cut to this size: at a random place in training, otherwise at the centre."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 0 in (self.std if isinstance(self.std, tuple) else (self.std,)):
            raise ValueError("has a std of 0, and values are divided by it")
        if self.shape is None:
            return self
        record = f"records of shape {shape_text(self.shape)}"
        if self.crop and len(self.shape) != 3:
            raise ValueError(f"cannot crop {record}: images have three axes")
        if self.crop and (self.crop[0] > self.shape[1] or self.crop[1] > self.shape[2]):
            raise ValueError(f"cannot crop {shape_text(self.crop)} out of {record}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if isinstance(values, tuple) and len(values) not in (1, *self.shape[:1]):
                raise ValueError(f"has a {name} of {len(values)} values for {record}")
        return self

    @property
    def sample_shape(self) -> Shape:
        assert self.shape is not None, "the shape is filled in when a job is opened"
        return self.shape


P = TypeVar("P", bound=Preprocess)


class DataSource(Preprocess):
    """A source of batches, with all the fields of `preprocess`."""

    shorthand: ClassVar[str] = "source"
    path_fields: ClassVar[tuple[str, ...]] = (
        "source",
        "labels",
        "root",
        "difficult",
        "mean",
        "std",
    )

    source: str
    """A file or folder, or a known data set such as `dataset:fashion-mnist/train`. Empty if no
    data is named yet."""
    format: DatasetFormat = "auto"
    """What the source is. `auto` tells from its suffix and content."""
    labels: str | None = None
    """The file of labels, for IDX and `.npy` sources."""
    labelled: bool = True
    """False if the records have no labels."""
    boxes: Count | None = None
    """The labels are up to this many boxes per image, from Darknet's label files: rows of x, y,
    width, height (fractions of the input) and class, padded with rows of zeros."""
    difficult: str | None = None
    """A list like `source` whose label files hold boxes that count neither for nor against mAP."""
    label_words: tuple[str, ...] = ()
    """For a list of bare paths: the label is the position of the word that occurs in the path."""
    skip_bad: bool = False
    """Leave out images that cannot be read, and say how many."""
    separators: str | None = None
    """For CSV: each of these characters ends a value. By default the file shows which it uses."""
    root: str | None = None
    """For a list: the folder that its paths start from."""
    augment: Augment | None = None
    """Written directly under `data`, it applies to training alone."""
    batch: Count = 64
    """Records per forward pass."""
    shuffle: bool | None = None
    """A new order on each pass over the data. By default, only in training."""
    with_replacement: bool = False
    """Shuffle as Darknet does: draw each record at random, with no passes over the data."""
    random_skip: Natural = 0
    """Start up to this many records in."""
    name: str = "data"
    """The name by which layers read the values."""
    label_name: str = "label"
    """The name by which layers read the labels."""

    @model_validator(mode="after")
    def _check_augment(self) -> Self:
        if self.augment and self.shape is not None and len(self.shape) != 3:
            raise ValueError(f"cannot augment records of shape {shape_text(self.shape)}")
        augment = self.augment or Augment()
        moves = self.crop or augment.shift or augment.zoom > 1 or self.resize == "none"
        if self.boxes and moves:
            raise ValueError(
                "has boxes, which do not follow crop, shift, zoom or `resize: none`; "
                "use augment.jitter and augment.rescale"
            )
        has_files = isinstance(self.mean, str) or isinstance(self.std, str)
        if augment.sizes != 1 and (self.crop or has_files):
            raise ValueError("has random sizes, so it can have no crop and no mean or std file")
        if self.boxes and self.label_words:
            raise ValueError("can have boxes or label_words, but not both")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.label_name) if self.labelled else (self.name,)

    def output_shapes(self) -> dict[str, Shape]:
        record = (self.sample_shape[0], *self.crop) if self.crop else self.sample_shape
        label = (self.batch, self.boxes, 5) if self.boxes else (self.batch,)
        labels = {self.label_name: label} if self.labelled else {}
        return {self.name: (self.batch, *record), **labels}


class Data(Spec):
    """The feeds of each phase. A feed's fields that stand directly under `data` apply to all."""

    train: Many[DataSource] = ()
    """What the net learns from: a path, a feed, or a list of feeds that run side by side."""
    val: Many[DataSource] = ()
    """What `solver.validation` measures."""
    test: Many[DataSource] = ()
    """What `solver.test` and `netwright test` measure."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for data_sources in (self.train, self.val, self.test):
            if len(data_sources) > 1 and any(data_source.skip_bad for data_source in data_sources):
                raise ValueError("cannot skip records of feeds that have to run side by side")
        return self

    def of(self, phase: Phase) -> tuple[DataSource, ...]:
        data_sources: tuple[DataSource, ...] = getattr(self, phase)
        return data_sources
