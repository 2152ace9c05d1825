"""Picture files to arrays of a given shape."""

import math
from pathlib import Path

import cv2
import numpy as np

from netwright.formats.files import damaged, read_bytes
from netwright.spec.feed import Feed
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
    data = np.frombuffer(read_bytes(path), np.uint8)
    try:
        picture = cv2.imdecode(data, cv2.IMREAD_ANYCOLOR) if data.size else None
    except cv2.error:
        picture = None
    if picture is None:
        raise damaged(path, "a picture", "it is cut short, or of an unknown format")
    return picture if picture.ndim == 2 else cv2.cvtColor(picture, cv2.COLOR_BGR2RGB)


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


def as_record(picture: Array, feed: Feed) -> Array:
    """An H x W or H x W x C picture in RGB, with the feed's size, channels and channel order."""
    target = picture_shape(feed.record_shape)
    if target is None:
        message = f"records of {shape_text(feed.record_shape)} are no grey or colour pictures"
        raise refusal("shape-mismatch", message, feed.at("shape"))
    channels, height, width = target
    picture = np.atleast_3d(picture)[:, :, :3]
    if picture.shape[2] > channels:
        picture = cv2.cvtColor(np.ascontiguousarray(picture), cv2.COLOR_RGB2GRAY)
    picture = np.atleast_3d(_resized(picture, height, width, fill=feed.resize == "fill"))
    record = np.broadcast_to(picture, (height, width, channels)).transpose(2, 0, 1)
    record = record[::-1] if feed.channel_order == "bgr" else record
    return np.ascontiguousarray(record).reshape(feed.record_shape)


def _resized(picture: Array, height: int, width: int, *, fill: bool) -> Array:
    rows, columns = picture.shape[:2]
    if (rows, columns) == (height, width):
        return picture
    method = cv2.INTER_LINEAR  # without smoothing, as the originals' tools stretch
    if fill:
        scale = max(height / rows, width / columns)
        kept_rows, kept_columns = max(round(height / scale), 1), max(round(width / scale), 1)
        top, left = (rows - kept_rows) // 2, (columns - kept_columns) // 2
        picture = picture[top : top + kept_rows, left : left + kept_columns]
        method = cv2.INTER_AREA if scale < 1 else method
    return cv2.resize(picture, (width, height), interpolation=method)
