"""Drawing boxes on an image, and writing it to a file."""

import colorsys
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from netwright.data.images.headers import IMAGE_COMMENT
from netwright.io.files import replacing
from netwright.spec.types import Array

_GOLDEN_RATIO = 0.618
_JPEG_QUALITY = 95

Mark = tuple[int, str, Sequence[float]]
"""A box's label, its caption and its corners."""


def write_boxes(path: Path, image: Array, boxes: Iterable[Mark]) -> None:
    """Write a grey or RGB image with boxes drawn on it."""
    height, width = image.shape[:2]
    canvas = np.broadcast_to(np.atleast_3d(image), (height, width, 3))[..., ::-1]
    canvas = canvas.clip(0, 255).astype(np.uint8, order="C")
    draw_boxes(canvas, boxes)
    write_image(path, canvas)


def write_image(path: Path, canvas: Array) -> None:
    """Write BGR pixels as a PNG file if the suffix says so, and otherwise as a JPEG file."""
    image = Image.fromarray(canvas[..., ::-1])
    with replacing(path) as partial:
        if path.suffix.lower() == ".png":
            chunks = PngInfo()
            chunks.add_text("Comment", IMAGE_COMMENT)
            image.save(partial, "PNG", pnginfo=chunks, compress_level=1)
        else:
            image.save(partial, "JPEG", comment=IMAGE_COMMENT, quality=_JPEG_QUALITY)


def draw_boxes(canvas: Array, boxes: Iterable[Mark], smallest: float = 1) -> None:
    """Draw on a BGR image. Lines and letters grow with it, from `smallest` times the usual."""
    height, width = canvas.shape[:2]
    size = max(min(height, width) / 400, smallest)
    for label, caption, corners in boxes:
        inside = np.nan_to_num(corners).clip(0, (width - 1, height - 1) * 2)
        left, top, right, bottom = inside.round().astype(int).tolist()
        colour = [255 * part for part in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 1, 1)]
        cv2.rectangle(canvas, (left, top), (right, bottom), colour, round(2 * size))
        origin = left, max(top - 4, round(14 * size))
        font = cv2.FONT_HERSHEY_SIMPLEX
        cv2.putText(canvas, caption, origin, font, size / 2, colour, round(size), cv2.LINE_AA)
