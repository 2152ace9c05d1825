"""Picture files to arrays of a given shape."""

import math
from pathlib import Path

import cv2
import numpy as np

from netwright.formats.files import damaged, read_bytes
from netwright.spec.feed import Preprocess
from netwright.spec.findings import refusal
from netwright.spec.types import Array, Shape, shape_text

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}

cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # we name bad files ourselves


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".")


def pictures_in(folder: Path) -> list[Path]:
    return sorted(filter(is_picture, folder.rglob("*")))


def decode(path: Path) -> Array:
    """Bytes of H x W x 3 in RGB, or H x W for a grey file. EXIF rotation is applied."""
    if (picture := decoded(read_bytes(path))) is None:
        raise damaged(path, "a picture", "it is cut short, or of an unknown format")
    return picture


def decoded(data: bytes) -> Array | None:
    try:
        picture = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYCOLOR) if data else None
    except cv2.error:
        return None
    return (
        picture
        if picture is None or picture.ndim == 2
        else cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)
    )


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
    picture = np.atleast_3d(picture)[:, :, :3]
    if picture.shape[2] > channels:
        picture = cv2.cvtColor(np.ascontiguousarray(picture), cv2.COLOR_RGB2GRAY)
    picture = np.atleast_3d(_resized(picture, height, width, fill=feed.resize == "fill"))
    record = np.broadcast_to(picture, (height, width, channels)).transpose(2, 0, 1)
    record = record[::-1] if feed.channel_order == "bgr" else record
    return np.ascontiguousarray(record).reshape(shape)


def filled_part(shape: Shape, height: int, width: int) -> tuple[int, int, int, int]:
    """The left, top, width and height of a picture's largest central part of this aspect."""
    rows, columns = shape[:2]
    scale = max(height / rows, width / columns)
    kept_rows, kept_columns = max(round(height / scale), 1), max(round(width / scale), 1)
    return (columns - kept_columns) // 2, (rows - kept_rows) // 2, kept_columns, kept_rows


def _resized(picture: Array, height: int, width: int, *, fill: bool) -> Array:
    rows, columns = picture.shape[:2]
    if (rows, columns) == (height, width):
        return picture
    method = cv2.INTER_LINEAR  # without smoothing, as the originals' tools stretch
    if fill:
        left, top, kept_columns, kept_rows = filled_part(picture.shape, height, width)
        picture = picture[top : top + kept_rows, left : left + kept_columns]
        method = cv2.INTER_AREA if kept_rows > height else method
    return cv2.resize(picture, (width, height), interpolation=method)
