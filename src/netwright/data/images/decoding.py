"""Image files to arrays of a given shape."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import cv2
import numpy as np
from PIL import ImageOps

from netwright.data.images.headers import JPEG_END, JPEG_START, UNREADABLE, Header
from netwright.data.images.pixels import Pixels, flattened
from netwright.findings import InputError, Location, input_error
from netwright.io.files import damaged
from netwright.io.folders import files_below
from netwright.io.memory_limit import is_bomb, read_whole
from netwright.spec.data_source import Decoding, Preprocess
from netwright.spec.types import Array, Shape, shape_text

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
Frame = tuple[float, float, float, float]
"""Left, top, width and height in an image's pixels."""

_MIDDLE_GREY = 127.5
_ENDS = {JPEG_START: JPEG_END, b"\x89P": b"IEND"}
_BYTES, _ANY_DEPTH = cv2.IMREAD_ANYCOLOR, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
_DECODER_BYTES = 24
"""The most that a decoder takes for each pixel, with its result."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def images_in(folder: Path) -> list[Path]:
    return list(filter(is_image, files_below(folder)))


def decode(path: Path, decoding: Decoding | None = None) -> Array:
    """Return an image file upright, as H x W x 3 in RGB or as H x W if it is grey.

    The values are bytes, except that a deep image gives floats if there is a `decoding`.
    """
    with _naming_memory(path):
        if (image := decoded(data := read_whole(path), decoding)) is None:
            raise _undecodable(path, data)
        return image


def decoded(data: bytes, decoding: Decoding | None = None) -> Array | None:
    """As `decode`, for a file's bytes. None stands for a damaged file."""
    if decoding is None:
        return _values(data, Header(data), _BYTES)
    pixels = _pixels(data)
    return None if pixels is None else flattened(pixels, decoding)


def read_pixels(path: Path) -> Pixels:
    """Return an image file upright, with its own depth and transparency."""
    with _naming_memory(path):
        if (pixels := _pixels(data := read_whole(path))) is None:
            raise _undecodable(path, data)
        return pixels


def require_decodable(path: Path) -> None:
    """Refuse what `read_pixels` would, but faster: a JPEG is decoded at an eighth of its size."""
    with _naming_memory(path):
        data = read_whole(path)
        flags = cv2.IMREAD_REDUCED_GRAYSCALE_8 if data.startswith(JPEG_START) else _ANY_DEPTH
        if _values(data, Header(data), flags) is None:
            raise _undecodable(path, data)


def _pixels(data: bytes) -> Pixels | None:
    """OpenCV reads more depths, and Pillow more kinds of transparency."""
    header = Header(data)
    if (values := _values(data, header, _ANY_DEPTH)) is None:
        return None
    if header.image and header.image.has_transparency_data:
        with suppress(*UNREADABLE):
            rgba = np.asarray(ImageOps.exif_transpose(header.image).convert("RGBA"))
            if values.dtype == np.uint8:  # OpenCV has multiplied a TIFF's colours by its alpha
                return Pixels(rgba[..., 0 if values.ndim == 2 else slice(3)].copy(), rgba[..., 3])
            if rgba.shape[:2] == values.shape[:2]:
                return Pixels(values, rgba[..., 3])
    return Pixels(values)


def _values(data: bytes, header: Header, flags: int) -> Array | None:
    if not data or _is_absurd(header, data) or header.is_unfinished:
        return None
    try:
        values = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error as error:
        if "Insufficient memory" in str(error):
            raise MemoryError from None
        values = None
    if values is None:
        # A decoder that runs out of memory midway fails as it does on damage. This raises then.
        np.empty(_DECODER_BYTES * math.prod(header.size), np.uint8)
        return None
    if values.ndim == 2:
        return values
    if values.dtype == np.uint8:
        return cv2.cvtColor(values, cv2.COLOR_BGR2RGB, dst=values)
    return values[..., 2::-1]


def _is_absurd(header: Header, data: bytes) -> bool:
    return is_bomb(3 * math.prod(header.size), len(data))


def _undecodable(path: Path, data: bytes) -> InputError:
    header = Header(data)
    if _is_absurd(header, data):
        message = f"it claims {shape_text(header.size)} pixels in {len(data):,} bytes"
        return input_error("too-large", message, Location(path))
    if (values := _values(data, header, _ANY_DEPTH)) is not None:
        message = f"its pixels are {values.dtype}, which only a job with `decoding` reads"
        fix = "add `decoding: {}` to the job's `data`, or to its `preprocess` if it has no data"
        return input_error("unsupported", message, Location(path), fix=fix)
    return damaged(path, "an image", "it is cut short, or of an unknown format")


@contextmanager
def _naming_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        fix = "scale the image down, or give the process more memory"
        message = "the memory ran out in decoding it"
        raise input_error("out-of-memory", message, Location(path), fix=fix) from None


def ends_well(path: Path) -> bool:
    """A quick sign that a file is whole: it can be read, and ends as its format does."""
    try:
        with path.open("rb") as file:
            start = file.read(2)
            file.seek(max(file.seek(0, os.SEEK_END) - 32, 0))
            return bool(start) and _ENDS.get(start, b"") in file.read()
    except (OSError, ValueError):
        return False


def is_turned(data: bytes) -> bool:
    """Whether an image file's EXIF data rotates or mirrors it."""
    if not any(mark in data for mark in (b"Exif", b"eXIf", b"EXIF")) or decoded(data) is None:
        return False
    flags = cv2.IMREAD_GRAYSCALE, cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION
    upright, stored = (cv2.imdecode(np.frombuffer(data, np.uint8), flag) for flag in flags)
    return upright is not None and stored is not None and not np.array_equal(upright, stored)


def image_shape(record: Shape) -> tuple[int, int, int] | None:
    """A record as channels, height and width. A flat one is taken for a square image."""
    if len(record) == 3:
        return (record[0], record[1], record[2]) if record[0] in (1, 3) else None
    if len(record) == 2:
        return 1, record[0], record[1]
    for channels in (1, 3):
        side = math.isqrt(math.prod(record) // channels)
        if len(record) == 1 and channels * side * side == record[0]:
            return channels, side, side
    return None


def as_sample(image: Array, data_source: Preprocess) -> Array:
    """An H x W or H x W x C image in RGB, with the feed's size, channels and channel order."""
    shape = data_source.shape or (
        data_source.channels or np.atleast_3d(image).shape[2],
        *image.shape[:2],
    )
    shape = (shape[0], *image.shape[:2]) if data_source.resize == "none" else shape
    target = image_shape(shape)
    if target is None:
        message = f"records of {shape_text(shape)} are no grey or colour images"
        raise input_error("shape-mismatch", message, data_source.at("shape"))
    channels, height, width = target
    image = np.atleast_3d(_resized(_at_most(image, channels), height, width, data_source))
    record = np.broadcast_to(image, (height, width, channels)).transpose(2, 0, 1)
    record = record[::-1] if data_source.channel_order == "bgr" else record
    return np.ascontiguousarray(record).reshape(shape)


def with_channels(image: Array, data_source: Preprocess) -> Array:
    """H x W x C at its own size, with the feed's channels in their order."""
    channels = data_source.sample_shape[0]
    image = np.atleast_3d(_at_most(image, channels))
    if image.shape[2] < channels:
        return image.repeat(channels, axis=2)
    return np.ascontiguousarray(image[..., ::-1]) if data_source.channel_order == "bgr" else image


def _at_most(image: Array, channels: int) -> Array:
    image = np.atleast_3d(image)[:, :, :3]
    if image.shape[2] > channels:
        return cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)
    return image


def frame(steps: Preprocess, height: int, width: int) -> Frame:
    """What the net's input covers of an image of this size. A letterbox overhangs it."""
    _, rows, columns = image_shape(steps.sample_shape) or (0, *steps.sample_shape[-2:])
    left, top, across, down = 0.0, 0.0, width / columns, height / rows
    if steps.resize == "fill" and steps.interpolation == "centres":
        left, top, kept_width, kept_height = _filled_part((height, width), rows, columns)
        across, down = kept_width / columns, kept_height / rows
    elif steps.resize in ("fill", "letterbox"):
        fill = steps.resize == "fill"
        new_rows, new_columns = _scaled_size((height, width), rows, columns, fill=fill)
        across, down = width / new_columns, height / new_rows
        x, y = (new_columns - columns) / 2, (new_rows - rows) / 2
        left, top = (int(x) * across, int(y) * down) if fill else (x * across, y * down)
    kept_rows, kept_columns = steps.crop or (rows, columns)
    start = left + (columns - kept_columns) // 2 * across, top + (rows - kept_rows) // 2 * down
    return *start, kept_columns * across, kept_rows * down


def _filled_part(shape: Shape, height: int, width: int) -> tuple[int, int, int, int]:
    """The left, top, width and height of an image's largest central part of this aspect."""
    rows, columns = shape[:2]
    scale = max(height / rows, width / columns)
    kept_rows, kept_columns = max(round(height / scale), 1), max(round(width / scale), 1)
    return (columns - kept_columns) // 2, (rows - kept_rows) // 2, kept_columns, kept_rows


def _scaled_size(shape: Shape, height: int, width: int, *, fill: bool) -> tuple[int, int]:
    """The size at which an image keeps its aspect and just fills, or fits in, this one."""
    rows, columns = shape[:2]
    if (width * rows < height * columns) != fill:
        return max(rows * width // columns, 1), width
    return height, max(columns * height // rows, 1)


def _resized(image: Array, height: int, width: int, steps: Preprocess) -> Array:
    fill = steps.resize == "fill"
    if fill and steps.interpolation == "centres" and image.shape[:2] != (height, width):
        left, top, columns, rows = _filled_part(image.shape, height, width)
        method = cv2.INTER_AREA if rows > height else cv2.INTER_LINEAR
        part = image[top : top + rows, left : left + columns]
        return cv2.resize(part, (width, height), interpolation=method)

    rows, columns = height, width
    if fill or steps.resize == "letterbox":
        rows, columns = _scaled_size(image.shape, height, width, fill=fill)
    top, left = abs(height - rows) // 2, abs(width - columns) // 2
    kept = np.s_[top : top + height, left : left + width] if fill else np.s_[:, :]
    if steps.interpolation == "corners":
        image = _corners_aligned(np.atleast_3d(image), (rows, columns), kept)
    elif image.shape[:2] != (rows, columns):  # without smoothing, as the originals' tools stretch
        image = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_LINEAR)
    if steps.resize != "letterbox":
        return image
    boxed = np.full((height, width, *image.shape[2:]), _MIDDLE_GREY, np.float32)
    boxed[top : top + rows, left : left + columns] = image
    return boxed


def _corners_aligned(image: Array, size: Shape, kept: tuple[slice, slice]) -> Array:
    """Bilinear in float32. OpenCV's warps would round the weights.

    Only the `kept` part is made, since a thin image that fills a square is very long.
    """

    def neighbours(old: int, new: int, part: slice) -> tuple[Array, Array]:
        steps = np.arange(*part.indices(new))
        places = steps * (old - 1) / (new - 1) if new > 1 else np.array([old - 1])
        before = places.astype(np.intp)
        return np.r_[before, np.minimum(before + 1, old - 1)], (places - before).astype(np.float32)

    if image.shape[:2] == size:
        return image[kept].astype(np.float32)
    (rows, down), (columns, across) = map(neighbours, image.shape[:2], size, kept)
    height, width = len(down), len(across)
    planes = image.take(rows, 0).take(columns, 1).transpose(2, 0, 1).astype(np.float32, "C")
    planes = planes[..., :width] + across * (planes[..., width:] - planes[..., :width])
    resized: Array = planes[:, :height] + down[:, None] * (planes[:, height:] - planes[:, :height])
    return resized.transpose(1, 2, 0)
