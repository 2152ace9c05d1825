"""Launching copies between strided arrays."""

import math
from collections.abc import Sequence

from netwright.engine.cpu import budget
from netwright.kernels import copying
from netwright.kernels.copying import Axis, Batch
from netwright.kernels.feature_maps import FeatureMap, Grid, Window
from netwright.kernels.jit import target as cpu
from netwright.kernels.jit.ir import ceil_div
from netwright.kernels.jit.kernel import Fixed
from netwright.kernels.jit.memory import allocate
from netwright.kernels.jit.program import Recorder
from netwright.kernels.jit.vectors import Pointer

_ONE = Axis(1, 1, 1)
_LONG_RUN = 1024


def copy(
    recorder: Recorder, source: Pointer | None, target: Pointer, axes: Sequence[tuple[int, ...]]
) -> None:
    """Copy an array, given each axis's size and two strides. Without a source, write zeros."""
    rest = _merged([Axis(*axis) for axis in axes])
    if any(axis.size < 1 for axis in rest):
        return
    written = next((axis for axis in rest if axis.target == 1), _ONE)
    read = next((axis for axis in rest if axis.source == 1), _ONE)
    inner = [written] if written.source == 1 or read is _ONE else [written, read]
    if inner[0].source != 1 and len(inner) == 1:
        inner = [_ONE]
    rest = [axis for axis in rest if all(axis is not each for each in inner)]

    longest = max(inner, key=lambda axis: axis.size)
    if math.prod(axis.size for axis in rest) < 2 * recorder.threads and longest.size > _LONG_RUN:
        # The outer axes give too few jobs, so the longest inner one is cut into pieces.
        pieces, left = divmod(longest.size, _LONG_RUN)
        others = [*rest, *(axis for axis in inner if axis is not longest)]
        across = pieces, longest.source * _LONG_RUN, longest.target * _LONG_RUN
        piece = [axis._replace(size=_LONG_RUN) if axis is longest else axis for axis in inner]
        _launch(recorder, source, target, [*rest, Axis(*across)], piece)
        source = None if source is None else source + pieces * across[1]
        copy(recorder, source, target + pieces * across[2], [*others, longest._replace(size=left)])
    else:
        _launch(recorder, source, target, rest, inner)


def _launch(
    recorder: Recorder,
    source: Pointer | None,
    target: Pointer,
    outer: list[Axis],
    inner: list[Axis],
) -> None:
    *first, last = [_ONE] * (3 - len(outer)) + outer
    count = math.prod(axis.size for axis in first)
    floats = math.prod(axis.size for axis in inner)
    span = min(budget.items_per_job(count * last.size, recorder.threads, floats), last.size)
    batch = Batch((*first, last), span, ceil_div(last.size, span))
    jobs = count * batch.pieces
    if len(inner) == 1:
        tail = Fixed(floats % cpu.lanes())
        recorder.launch(copying.copy, jobs)(source, target, batch, floats, tail)
    else:
        assert source is not None
        rows, columns = inner
        tails = Fixed(rows.size % copying.SIDE), Fixed(columns.size % copying.SIDE)
        recorder.launch(copying.transpose, jobs)(source, target, batch, rows, columns, tails)


def _merged(axes: list[Axis]) -> list[Axis]:
    """Drop the axes of length 1, and join neighbours that one stride runs through."""
    merged: list[Axis] = []
    for axis in (axis for axis in axes if axis.size != 1):
        if merged and merged[-1][1:] == (axis.source * axis.size, axis.target * axis.size):
            axis = axis._replace(size=axis.size * merged.pop().size)
        merged.append(axis)
    return merged


def fill_zeros(recorder: Recorder, target: Pointer, count: int) -> None:
    copy(recorder, None, target, [(count, 1, 1)])


def copy_map(recorder: Recorder, source: FeatureMap | None, target: FeatureMap) -> None:
    """Copy a feature map, unless it is in its place already. Without a source, write zeros."""
    if source != target:
        like = source or target
        axes = zip(target.shape, (*like.strides, 1), (*target.strides, 1), strict=True)
        copy(recorder, source and source.data, target.data, list(axes))


def padded(recorder: Recorder, x: FeatureMap, window: Window, outputs: Grid) -> FeatureMap:
    """Return all that some outputs' windows cover, which is a copy if that includes padding."""
    height, width = window.reach(outputs)
    rows = range(max(-window.pad_top, 0), min(height - window.pad_top, x.height))
    columns = range(max(-window.pad_left, 0), min(width - window.pad_left, x.width))
    inside = x.sliced(rows, columns)
    if (inside.height, inside.width) == (height, width):
        return inside
    result = FeatureMap.new(Grid(x.images, height, width), x.channels)
    if not (rows and columns):
        copy_map(recorder, None, result)
        return result
    top, left = rows.start + window.pad_top, columns.start + window.pad_left
    rows, columns = range(top, top + len(rows)), range(left, left + len(columns))
    for margin in (range(top), range(rows.stop, height)):
        copy_map(recorder, None, result.sliced(margin, range(width)))
    for margin in (range(left), range(columns.stop, width)):
        copy_map(recorder, None, result.sliced(rows, margin))
    copy_map(recorder, inside, result.sliced(rows, columns))
    return result


def flatten(recorder: Recorder, x: FeatureMap, place: Pointer | None = None) -> FeatureMap:
    """Return each image as one pixel, whose channels are its values in NCHW order."""
    if x.height * x.width == 1 and place is None:
        return x
    size = math.prod(x.shape[1:])
    data = allocate(x.images * size) if place is None else place
    flat = FeatureMap.dense(data, (x.images, 1, 1), size)
    axes = zip(x.shape, (*x.strides, 1), _planar_strides(x, flat), strict=True)
    copy(recorder, x.data, flat.data, list(axes))
    return flat


def unflatten(recorder: Recorder, flat: FeatureMap, x: FeatureMap) -> None:
    """Undo `flatten`, into `x`."""
    axes = zip(x.shape, _planar_strides(x, flat), (*x.strides, 1), strict=True)
    copy(recorder, flat.data, x.data, list(axes))


def _planar_strides(x: FeatureMap, flat: FeatureMap) -> tuple[int, ...]:
    return flat.image_stride, x.width, 1, x.height * x.width
