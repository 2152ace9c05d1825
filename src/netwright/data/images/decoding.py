"""Picture files to arrays of a given shape."""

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
from netwright.findings import InputError, Place, refusal
from netwright.io.files import damaged
from netwright.io.folders import files_below
from netwright.io.memory_limit import is_bomb, read_whole
from netwright.spec.feed import Decoding, Preprocess
from netwright.spec.types import Array, Shape, shape_text

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
Frame = tuple[float, float, float, float]
"""Left, top, width and height in a picture's pixels."""

_MIDDLE_GREY = 127.5
_ENDS = {JPEG_START: JPEG_END, b"\x89P": b"IEND"}
_BYTES, _ANY_DEPTH = cv2.IMREAD_ANYCOLOR, cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
_DECODER_BYTES = 24
"""The most that a decoder takes for each pixel, with its result."""


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def pictures_in(folder: Path) -> list[Path]:
    return list(filter(is_picture, files_below(folder)))


def decode(path: Path, decoding: Decoding | None = None) -> Array:
    """Return an image file upright, as H x W x 3 in RGB or as H x W if it is grey.

    The values are bytes, except that a deep image gives floats if there is a `decoding`.
    """
    with _naming_memory(path):
        if (picture := decoded(data := read_whole(path), decoding)) is None:
            raise _undecodable(path, data)
        return picture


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
        return refusal("too-large", message, Place(path))
    if (values := _values(data, header, _ANY_DEPTH)) is not None:
        message = f"its pixels are {values.dtype}, which only a job with `decoding` reads"
        fix = "add `decoding: {}` to the job's `data`, or to its `preprocess` if it has no data"
        return refusal("unsupported", message, Place(path), fix=fix)
    return damaged(path, "a picture", "it is cut short, or of an unknown format")


@contextmanager
def _naming_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        fix = "scale the image down, or give the process more memory"
        message = "the memory ran out in decoding it"
        raise refusal("out-of-memory", message, Place(path), fix=fix) from None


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
    """Whether a picture file's EXIF data rotates or mirrors it."""
    if not any(mark in data for mark in (b"Exif", b"eXIf", b"EXIF")) or decoded(data) is None:
        return False
    flags = cv2.IMREAD_GRAYSCALE, cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION
    upright, stored = (cv2.imdecode(np.frombuffer(data, np.uint8), flag) for flag in flags)
    return upright is not None and stored is not None and not np.array_equal(upright, stored)


def picture_shape(record: Shape) -> tuple[int, int, int] | None:
    """A record as channels, height and width. A flat one is taken for a square picture."""
    if len(record) == 3:
        return (record[0], record[1], record[2]) if record[0] in (1, 3) else None
    if len(record) == 2:
        return 1, record[0], record[1]
    for channels in (1, 3):
        side = math.isqrt(math.prod(record) // channels)
        if len(record) == 1 and channels * side * side == record[0]:
            return channels, side, side
    return None


def as_record(picture: Array, feed: Preprocess) -> Array:
    """An H x W or H x W x C picture in RGB, with the feed's size, channels and channel order."""
    shape = feed.shape or (feed.channels or np.atleast_3d(picture).shape[2], *picture.shape[:2])
    shape = (shape[0], *picture.shape[:2]) if feed.resize == "none" else shape
    target = picture_shape(shape)
    if target is None:
        message = f"records of {shape_text(shape)} are no grey or colour pictures"
        raise refusal("shape-mismatch", message, feed.at("shape"))
    channels, height, width = target
    picture = np.atleast_3d(_resized(_at_most(picture, channels), height, width, feed))
    record = np.broadcast_to(picture, (height, width, channels)).transpose(2, 0, 1)
    record = record[::-1] if feed.channel_order == "bgr" else record
    return np.ascontiguousarray(record).reshape(shape)


def with_channels(picture: Array, feed: Preprocess) -> Array:
    """H x W x C at its own size, with the feed's channels in their order."""
    channels = feed.record_shape[0]
    picture = np.atleast_3d(_at_most(picture, channels))
    if picture.shape[2] < channels:
        return picture.repeat(channels, axis=2)
    return np.ascontiguousarray(picture[..., ::-1]) if feed.channel_order == "bgr" else picture


def _at_most(picture: Array, channels: int) -> Array:
    picture = np.atleast_3d(picture)[:, :, :3]
    if picture.shape[2] > channels:
        return cv2.cvtColor(np.ascontiguousarray(picture), cv2.COLOR_RGB2GRAY)
    return picture


def frame(steps: Preprocess, height: int, width: int) -> Frame:
    """What the net's input covers of a picture of this size. A letterbox overhangs it."""
    _, rows, columns = picture_shape(steps.record_shape) or (0, *steps.record_shape[-2:])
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
    """The left, top, width and height of a picture's largest central part of this aspect."""
    rows, columns = shape[:2]
    scale = max(height / rows, width / columns)
    kept_rows, kept_columns = max(round(height / scale), 1), max(round(width / scale), 1)
    return (columns - kept_columns) // 2, (rows - kept_rows) // 2, kept_columns, kept_rows


def _scaled_size(shape: Shape, height: int, width: int, *, fill: bool) -> tuple[int, int]:
    """The size at which a picture keeps its aspect and just fills, or fits in, this one."""
    rows, columns = shape[:2]
    if (width * rows < height * columns) != fill:
        return max(rows * width // columns, 1), width
    return height, max(columns * height // rows, 1)


def _resized(picture: Array, height: int, width: int, steps: Preprocess) -> Array:
    fill = steps.resize == "fill"
    if fill and steps.interpolation == "centres" and picture.shape[:2] != (height, width):
        left, top, columns, rows = _filled_part(picture.shape, height, width)
        method = cv2.INTER_AREA if rows > height else cv2.INTER_LINEAR
        part = picture[top : top + rows, left : left + columns]
        return cv2.resize(part, (width, height), interpolation=method)

    rows, columns = height, width
    if fill or steps.resize == "letterbox":
        rows, columns = _scaled_size(picture.shape, height, width, fill=fill)
    top, left = abs(height - rows) // 2, abs(width - columns) // 2
    kept = np.s_[top : top + height, left : left + width] if fill else np.s_[:, :]
    if steps.interpolation == "corners":
        picture = _corners_aligned(np.atleast_3d(picture), (rows, columns), kept)
    elif picture.shape[:2] != (rows, columns):  # without smoothing, as the originals' tools stretch
        picture = cv2.resize(picture, (columns, rows), interpolation=cv2.INTER_LINEAR)
    if steps.resize != "letterbox":
        return picture
    boxed = np.full((height, width, *picture.shape[2:]), _MIDDLE_GREY, np.float32)
    boxed[top : top + rows, left : left + columns] = picture
    return boxed


def _corners_aligned(picture: Array, size: Shape, kept: tuple[slice, slice]) -> Array:
    """Bilinear in float32. OpenCV's warps would round the weights.

    Only the `kept` part is made, since a thin picture that fills a square is very long.
    """

    def neighbours(old: int, new: int, part: slice) -> tuple[Array, Array]:
        steps = np.arange(*part.indices(new))
        places = steps * (old - 1) / (new - 1) if new > 1 else np.array([old - 1])
        before = places.astype(np.intp)
        return np.r_[before, np.minimum(before + 1, old - 1)], (places - before).astype(np.float32)

    if picture.shape[:2] == size:
        return picture[kept].astype(np.float32)
    (rows, down), (columns, across) = map(neighbours, picture.shape[:2], size, kept)
    height, width = len(down), len(across)
    planes = picture.take(rows, 0).take(columns, 1).transpose(2, 0, 1).astype(np.float32, "C")
    planes = planes[..., :width] + across * (planes[..., width:] - planes[..., :width])
    resized: Array = planes[:, :height] + down[:, None] * (planes[:, height:] - planes[:, :height])
    return resized.transpose(1, 2, 0)
