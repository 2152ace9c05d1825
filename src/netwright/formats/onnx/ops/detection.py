"""Exporters of the detection layers."""

import numpy as np

from netwright.formats.onnx import wire
from netwright.formats.onnx.builder import END, Builder, exports
from netwright.spec.layers.detection import ROW, Detections, PriorBoxes, Suppress, Suppression

_EXCLUDED = -1e30
"""The score of a box that has been excluded."""


@exports(PriorBoxes)
def prior_boxes(layer: PriorBoxes, b: Builder, cells: str, image: str) -> str:
    """Compute the priors from the shapes. Runtimes fold them once the shapes are known."""
    counts = b.as_floats(b.sizes(cells, 2))
    size = b.floats(layer.picture) if layer.picture else b.as_floats(b.sizes(image, 2))
    steps = b.floats(layer.step) if layer.step else b("Div", size, counts)

    def along(axis: int, pattern: list[int], shape: list[int]) -> str:
        count, step = (b("Gather", each, b.ints(axis)) for each in (counts, steps))
        centres = b("Mul", b("Add", b("Range", 0, count, 1), layer.offset), step)
        return b("Mul", b.reshape(centres, shape), b.floats(pattern))

    halves = np.array(layer.sizes()) / 2
    centres = b("Add", along(0, [0, 1, 0, 1], [-1, 1, 1, 1]), along(1, [1, 0, 1, 0], [1, -1, 1, 1]))
    corners = b("Add", centres, b.floats(np.hstack([-halves, halves])))
    corners = b("Div", corners, b("Gather", size, b.ints([1, 0, 1, 0])))
    corners = b("Clip", corners, 0, 1) if layer.clip else corners
    variances = b("Add", b("Mul", corners, 0), b.floats(layer.variances))
    return b("Concat", *(b.reshape(x, [1, 1, -1]) for x in (corners, variances)), axis=1)


def decoded(layer: Suppression, b: Builder, *inputs: str) -> tuple[str, str]:
    """Return boxes of N x priors x 4, and scores of N x priors x classes."""
    if isinstance(layer, Detections):
        return _moved_priors(layer, b, *inputs)
    rows = b("Concat", *inputs, axis=1)
    return b.slice(rows, [0], [4], [2]), b.slice(rows, [4], [END], [2])


def _moved_priors(
    layer: Detections, b: Builder, offsets: str, scores: str, priors: str
) -> tuple[str, str]:
    if not layer.shared_boxes:
        raise b.refuse("its classes each have their own boxes")
    both = b.reshape(priors, [2, -1, 4])
    corners, variances = (b.slice(both, [i], [i + 1], [0]) for i in (0, 1))
    moves = b.reshape(offsets, [0, -1, 4])
    moves = b("Mul", moves, variances) if layer.use_variances else moves

    def halves(x: str) -> tuple[str, str]:
        return b.slice(x, [0], [2], [2]), b.slice(x, [2], [4], [2])

    if layer.coding != "corner":
        starts, ends = halves(corners)
        sizes = b("Sub", ends, starts)
    if layer.coding == "centre_size":
        shifts, growths = halves(moves)
        centres = b("Add", b("Mul", b("Add", starts, ends), 0.5), b("Mul", shifts, sizes))
        reach = b("Mul", b("Mul", sizes, b("Exp", growths)), 0.5)
        boxes = b("Concat", b("Sub", centres, reach), b("Add", centres, reach), axis=2)
    elif layer.coding == "corner_size":
        boxes = b("Add", corners, b("Mul", moves, b("Concat", sizes, sizes, axis=2)))
    else:
        boxes = b("Add", corners, moves)
    boxes = b("Clip", boxes, 0, 1) if layer.clip else boxes
    return boxes, b.reshape(scores, [0, -1, layer.classes])


@exports(Detections)
def detections(layer: Detections, b: Builder, *inputs: str) -> str:
    """Export the layer's rows, except that there are none where nothing is found."""
    if layer.tightening != 1:
        raise b.refuse("ONNX has no suppression whose limit tightens")
    boxes, scores = decoded(layer, b, *inputs)
    scores = b("Transpose", scores, perm=[0, 2, 1])
    is_background = np.arange(layer.classes) == layer.background
    scores = b("Add", scores, b.floats(is_background[:, None] * _EXCLUDED))
    scores = _keep_top(b, scores, 2, layer.candidates) if layer.candidates else scores
    least = _EXCLUDED / 2 if layer.threshold is None else layer.threshold
    limits = b.ints([layer.candidates or END]), b.floats([min(layer.overlap, 1)]), b.floats([least])
    # A box that ends before it starts has no area, where ONNX would turn it round.
    starts = b.slice(boxes, [0], [2], [2])
    upright = b("Concat", starts, b("Max", starts, b.slice(boxes, [2], [4], [2])), axis=2)
    picked = _nms(b, upright, scores, *limits)
    picked_scores = b("GatherND", scores, picked)
    if layer.keep:
        survivors = b.rows(
            b("ScatterND", b("Expand", _EXCLUDED, b("Shape", scores)), picked, picked_scores)
        )
        best = b("Reshape", _keep_top(b, survivors, 1, layer.keep), b("Shape", scores))
        stays = b("Greater", b("GatherND", best, picked), _EXCLUDED / 2)
        picked, picked_scores = (b("Compress", x, stays, axis=0) for x in (picked, picked_scores))
    return _detection_rows(b, picked, picked_scores, _corners(b, boxes, picked))


@exports(Suppress)
def suppress(layer: Suppress, b: Builder, *inputs: str) -> str:
    boxes, scores = decoded(layer, b, *inputs)
    scores = b("Transpose", scores, perm=[0, 2, 1])
    scores = b("Reshape", _keep_top(b, b.rows(scores), 1, layer.candidates), b("Shape", scores))
    iou_limit = 1 if layer.distance_power else min(layer.overlap, 1)
    limits = b.ints([layer.candidates]), b.floats([iou_limit]), b.floats([layer.threshold])
    picked = _nms(b, boxes, scores, *limits)
    if layer.distance_power:  # then that has only put them in order
        # OpenCV cannot run the loop on no boxes. One more, in the last place, beats none of them.
        candidates = b("Concat", picked, b.ints([[0, 0, 0]]), axis=0)
        stays = _greedy_survivors(
            b, _suppression_matrix(layer, b, candidates, _corners(b, boxes, candidates))
        )
        picked = b("Compress", picked, b.slice(stays, [0], [-1], [0]), axis=0)
    return _detection_rows(b, picked, b("GatherND", scores, picked), _corners(b, boxes, picked))


def _nms(b: Builder, boxes: str, scores: str, *limits: str) -> str:
    """Return a row of image, class and box for each survivor of non-maximum suppression."""
    rows = b("NonMaxSuppression", boxes, scores, *limits)
    return b.reshape(rows, [-1, 3])  # OpenCV gives a single row as a vector


def _suppression_matrix(layer: Suppress, b: Builder, picked: str, corners: str) -> str:
    """Return a matrix with a 1 where the box of its row would suppress that of its column."""

    def both(x: str) -> tuple[str, str]:
        return b("Unsqueeze", x, b.ints([1])), b("Unsqueeze", x, b.ints([0]))

    def folded(operator: str, x: str) -> str:
        return b(operator, x, axes=[-1], keepdims=0)

    starts, ends = b.slice(corners, [0], [2], [1]), b.slice(corners, [2], [4], [1])
    sides = b("Sub", b("Min", *both(ends)), b("Max", *both(starts)))
    intersections = folded("ReduceProd", b("Relu", sides))
    unions = b("Sub", b("Add", *both(folded("ReduceProd", b("Sub", ends, starts)))), intersections)
    distances = folded("ReduceSumSquare", b("Mul", b("Sub", *both(b("Add", starts, ends))), 0.5))
    diagonals = folded("ReduceSumSquare", b("Sub", b("Max", *both(ends)), b("Min", *both(starts))))
    apart = b("Pow", b("Div", distances, diagonals), layer.distance_power or 1)
    is_close = b("Greater", b("Sub", b("Div", intersections, unions), apart), layer.overlap)
    group = b.as_floats(b.slice(picked, [0], [2], [1]))
    is_rival = b("Equal", folded("ReduceL1", b("Sub", *both(group))), 0)
    return b("Trilu", b.as_floats(b("And", is_close, is_rival)), b.ints(1))


def _greedy_survivors(b: Builder, matrix: str) -> str:
    """Return which boxes stay: those that no box that stays suppresses. Each round settles more."""
    first = len(b.nodes)
    turn, going, before = (b.fresh(f"{b.scope}/{name}") for name in ("turn", "going", "before"))
    suppressors = b(
        "ReduceSum", b("Mul", matrix, b("Unsqueeze", before, b.ints([1]))), b.ints([0]), keepdims=0
    )
    after = b.as_floats(b("Less", suppressors, 0.5))
    goes_on = b("Greater", b("ReduceL1", b("Sub", after, before), keepdims=0), 0)
    nodes, b.nodes[first:] = b.nodes[first:], []

    declared = wire.value_info
    inputs = [declared(turn, wire.INT64, []), declared(going, wire.BOOL, [])]
    inputs += [declared(before, wire.FLOAT, [None])]
    outputs = [declared(goes_on, wire.BOOL, []), declared(after, wire.FLOAT, [None])]
    body = wire.Graph(node=nodes, name=f"{b.scope}/round", input=inputs, output=outputs)
    everyone = b("Expand", 1, b.sizes(matrix, 0, 1))
    always = b("Greater", 1, 0)
    return b("Greater", b("Loop", "", always, everyone, body=body), 0.5)


def _corners(b: Builder, boxes: str, picked: str) -> str:
    return b("GatherND", boxes, b("Gather", picked, b.ints([0, 2]), axis=1))


def _detection_rows(b: Builder, picked: str, picked_scores: str, corners: str) -> str:
    numbers = b.as_floats(b.slice(picked, [0], [2], [1]))
    rows = b("Concat", numbers, b("Unsqueeze", picked_scores, b.ints([1])), corners, axis=1)
    return b.reshape(b("Unsqueeze", rows, b.ints([0, 1])), [1, 1, 0, ROW])


def _keep_top(b: Builder, scores: str, axis: int, count: int) -> str:
    """Return the scores with all but the `count` highest along an axis excluded."""
    wanted = b("Min", b.ints([count]), b.sizes(scores, axis, axis + 1))
    values, indices = b.several(2, "TopK", scores, wanted, axis=axis)
    return b(
        "ScatterElements", b("Expand", _EXCLUDED, b("Shape", scores)), indices, values, axis=axis
    )
