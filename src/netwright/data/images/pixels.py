"""Transparency and deep values, and how they become opaque values from 0 to 255."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from netwright.spec.data_source import Decoding, ValueRange
from netwright.spec.types import Array

_BLACK, _GREY, _WHITE = 0, 128, 255
_LEAST_CONTRAST = 48
"""The mean distance from a background, out of 255, at which an image stands out against it."""
_NO_DATA = 1e30
"""Floats beyond this mark missing pixels, as NaNs do."""


class Pixels(NamedTuple):
    """An image as its file holds it."""

    values: Array
    """H x W, or H x W x 3 in RGB, in the file's own type."""
    alpha: Array | None = None
    """H x W bytes, of which 255 is opaque."""


def flattened(pixels: Pixels, decoding: Decoding) -> Array:
    """Scale an image to 0 to 255 and lay it on the background. Deep values stay unrounded."""
    values = _scaled(pixels.values, decoding)
    if (opacity := _opacity(pixels)) is None:
        return values
    background = np.float32(decoding.background)
    blended: Array = background + opacity * (values - background)
    return blended.round().astype(np.uint8) if values.dtype == np.uint8 else blended


def from_array(array: Array, decoding: Decoding | None) -> Array:
    """Treat a caller's H x W or H x W x C array as the job treats a file with those pixels.

    Its values are taken to run to 255, unless the job states a range for their type.
    """
    if decoding is None:
        return array if array.dtype == np.uint8 else array.astype(np.float32)
    is_deep = array.dtype != np.uint8 and _stated_range(array, decoding) is not None
    alpha = None
    if array.ndim == 3 and array.shape[2] == 4:
        opaque = _usual_range(array)[1] if is_deep else _WHITE
        alpha = (array[..., 3] * (_WHITE / opaque)).clip(0, _WHITE).round().astype(np.uint8)
        array = array[..., :3]
    if not is_deep:
        decoding = decoding.but(integer_range=(0, _WHITE), float_range=(0, _WHITE))
    return flattened(Pixels(array, alpha), decoding)


def decoding_for(images: Iterable[Pixels]) -> Decoding:
    """Choose the ranges that span these images, and a background that hides none of them."""
    integers: list[float] = []
    floats: list[float] = []
    hiding: set[int] = set()
    for pixels in images:
        if pixels.values.dtype != np.uint8:
            ends = floats if pixels.values.dtype.kind == "f" else integers
            ends += _extremes(pixels.values)
        hiding |= _hiding_backgrounds(pixels)
    background = next((shade for shade in (_WHITE, _BLACK) if shade not in hiding), _GREY)
    return Decoding(background=background, integer_range=_span(integers), float_range=_span(floats))


def _scaled(values: Array, decoding: Decoding) -> Array:
    if values.dtype == np.uint8:
        return values
    low, high = _stated_range(values, decoding) or _usual_range(values)
    present = np.where(_is_present(values), values, np.float64(low))
    scaled: Array = ((present - low) * (_WHITE / (high - low))).astype(np.float32)
    return scaled


def _stated_range(values: Array, decoding: Decoding) -> ValueRange | None:
    return decoding.float_range if values.dtype.kind == "f" else decoding.integer_range


def _usual_range(values: Array) -> ValueRange:
    return (0, 1) if values.dtype.kind == "f" else (0, 2**16 - 1)


def _is_present(values: Array) -> Array:
    return np.less(np.abs(values), np.float64(_NO_DATA))


def _opacity(pixels: Pixels) -> Array | None:
    """Return alpha from 0 to 1 in a shape that broadcasts, or None if the image is opaque."""
    values, alpha = pixels
    if alpha is None or alpha.min() == _WHITE:
        return None
    if not alpha.any() and (values != values[0, 0]).any():  # its writer left alpha unfilled
        return None
    opacity: Array = alpha / np.float32(_WHITE)
    return opacity if values.ndim == 2 else opacity[..., None]


def _extremes(values: Array) -> list[float]:
    present = values[_is_present(values)]
    return [float(present.min()), float(present.max())] if present.size else []


def _span(ends: list[float]) -> ValueRange | None:
    return (min(ends), max(ends)) if len(set(ends)) > 1 else None


def _hiding_backgrounds(pixels: Pixels) -> set[int]:
    """Return which of black and white the visible part of an image would blend into."""
    if (opacity := _opacity(pixels)) is None or not opacity.any():
        return set()
    values = _scaled(pixels.values, Decoding())
    shade = np.average(values, weights=np.broadcast_to(opacity, values.shape))
    return {end for end in (_BLACK, _WHITE) if abs(shade - end) < _LEAST_CONTRAST}
