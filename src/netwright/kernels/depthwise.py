"""Depthwise convolution and its weight gradient. Weights are vectors of channels x taps x lanes."""

from netwright.kernels.epilogue import Epilogue
from netwright.kernels.feature_maps import FeatureMap
from netwright.kernels.jit import target
from netwright.kernels.jit.ir import Variable, round_up
from netwright.kernels.jit.kernel import Job
from netwright.kernels.jit.vectors import Pointer, multiply_add, splat
from netwright.kernels.sliding import Strip, Walk, strips


def _taps(weights: Pointer, strip: Strip, row: int) -> list[Pointer]:
    """Return the addresses of a row of taps."""
    window, lanes = strip.walk.window, target.lanes()
    start = weights + (strip.channel * window.taps + row * window.width * lanes)
    return [start + tap * lanes for tap in range(window.width)]


def convolve(job: Job, x: FeatureMap, weights: Pointer, walk: Walk, epilogue: Epilogue) -> None:
    """Convolve each channel with its own filter."""
    whole = target.lanes()
    for strip in strips(job, walk):
        strip.prefetch(x)
        sums = [Variable(splat(0, whole)) for _ in range(strip.stretch.outputs)]
        for row in strip.rows():
            taps = [tap.load(whole) for tap in _taps(weights, strip, row)]
            for column, readers in strip.columns():
                value = strip.input_at(x, row, column).load(strip.lanes).resized(whole)
                for output, tap in readers:
                    sums[output].value = multiply_add(value, taps[tap], sums[output].value)
        strip.finish(epilogue, [total.value for total in sums])


def weight_gradient(job: Job, x: FeatureMap, dy: FeatureMap, sums: Pointer, walk: Walk) -> None:
    """Add the gradient of the weights to `sums`, which has a copy of them for each band."""
    whole = target.lanes()
    size = round_up(walk.channels, whole) * walk.window.taps
    for strip in strips(job, walk):
        strip.prefetch(x)
        places = [dy.at(*pixel) + strip.channel for pixel in strip.pixels]
        if walk.lookahead is not None:
            for place in places:
                (place + walk.lookahead * dy.pixel_stride).prefetch()
        gradients = [place.load(strip.lanes).resized(whole) for place in places]
        for row in strip.rows():
            taps = _taps(sums + strip.band * size, strip, row)
            totals = [splat(0, whole)] * len(taps)
            for column, readers in strip.columns():
                value = strip.input_at(x, row, column).load(strip.lanes).resized(whole)
                for output, tap in readers:
                    totals[tap] = multiply_add(value, gradients[output], totals[tap])
            for place, total in zip(taps, totals, strict=True):
                place.store(place.load(whole) + total)
