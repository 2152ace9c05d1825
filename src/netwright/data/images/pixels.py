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
_BIT_DEPTHS = 8, 10, 12, 14, 16
_OVERSHOOT = 0.5
"""How far beyond 0 to 1 resampling may take the values of an image of floats."""


class Pixels(NamedTuple):
    """An image as its file holds it."""

    values: Array
    """The pixels as H x W, or as H x W x 3 in RGB, in the file's own type."""
    alpha: Array | None = None
    """The opacity as H x W bytes, of which 255 is opaque."""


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
    is_deep = not _holds_bytes(array) and _stated_range(array, decoding) is not None
    alpha = None
    if array.ndim == 3 and array.shape[2] == 4:
        opaque = _usual_range(array)[1] if is_deep else _WHITE
        alpha = (array[..., 3] * (_WHITE / opaque)).clip(0, _WHITE).round().astype(np.uint8)
        array = array[..., :3]
    if not is_deep:
        decoding = decoding.with_changes(integer_range=(0, _WHITE), float_range=(0, _WHITE))
    return flattened(Pixels(array, alpha), decoding)


def decoding_for(images: Iterable[Pixels]) -> Decoding:
    """Choose the ranges that suit these images, and a background that hides none of them.

    The ranges span the deep values. Beside images of bytes they are those of a whole bit depth
    instead, so that one scene decodes alike at either depth.
    """
    integers: list[float] = []
    floats: list[float] = []
    hiding: set[int] = set()
    is_deep = []
    for pixels in images:
        is_deep.append(pixels.values.dtype != np.uint8)
        if is_deep[-1]:
            ends = floats if pixels.values.dtype.kind == "f" else integers
            ends += _extremes(pixels.values)
        hiding |= _hiding_backgrounds(pixels)
    background = next((shade for shade in (_WHITE, _BLACK) if shade not in hiding), _GREY)
    if all(is_deep):
        integer_range = _span(integers)
        float_range = _span(floats)
    else:
        # A few dark images do not show that a sensor had fewer than 16 bits.
        depths = _BIT_DEPTHS if 2 * sum(is_deep) > len(is_deep) else (8, 16)
        integer_range = _whole_range(integers, [2**bits - 1 for bits in depths])
        is_usual = all(-_OVERSHOOT <= end <= 1 + _OVERSHOOT for end in floats)
        float_range = None if is_usual else _whole_range(floats, [_WHITE, 2**16 - 1])
    return Decoding(background=background, integer_range=integer_range, float_range=float_range)


def _holds_bytes(array: Array) -> bool:
    """Tell whether an array has bytes, perhaps in 64-bit integers, which no image file has."""
    if array.dtype.kind in "iu" and array.itemsize == 8:
        return bool(array.min() >= 0 and array.max() <= _WHITE)
    return bool(array.dtype == np.uint8)


def _scaled(values: Array, decoding: Decoding) -> Array:
    """Map deep values to floats from 0 to 255. Missing pixels become 0."""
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


def _whole_range(ends: list[float], tops: list[int]) -> ValueRange | None:
    """Return the first range from 0 to one of `tops` that holds these values, or their span."""
    fitting = ((0, top) for top in tops if ends and min(ends) >= 0 and max(ends) <= top)
    return next(fitting, None) or _span(ends)


def _hiding_backgrounds(pixels: Pixels) -> set[int]:
    """Return which of black and white the visible part of an image would blend into."""
    if (opacity := _opacity(pixels)) is None or not opacity.any():
        return set()
    values = _scaled(pixels.values, Decoding())
    shade = np.average(values, weights=np.broadcast_to(opacity, values.shape))
    return {end for end in (_BLACK, _WHITE) if abs(shade - end) < _LEAST_CONTRAST}
