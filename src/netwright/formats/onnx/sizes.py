"""Which sizes of a net's inputs can be left free, and which of its outputs' then follow."""

from collections.abc import Sequence

from netwright.spec.findings import InputError
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.types import Shape

Sizes = dict[Value, list[int | str]]

# Nets that join maps of several scales need multiples of their stride.
_GROWTH = {"batch": (1, 3), "height": (128, 384), "width": (256, 640)}


def free_sizes(
    graph: Graph, nodes: Sequence[Node], inputs: Sequence[Value], *, batch: bool, picture: bool
) -> Sizes:
    """A size is free if the layers and their weights accept others in its place."""
    declared = graph.check_shapes(nodes, {value: value.shape for value in inputs})
    sizes: Sizes = {value: list(shape) for value, shape in declared.items()}
    first = next((value.shape for value in inputs if value.shape), ())
    image = next((value.shape for value in inputs if len(value.shape) == 4), ())
    groups = [
        (batch, {"batch": 0}, [v for v in inputs if first and v.shape[:1] == first[:1]]),
        (
            picture,
            {"height": 2, "width": 3},
            [v for v in inputs if image and v.shape[2:] == image[2:]],
        ),
    ]
    for is_wanted, axes, members in groups:
        trials = [{v: _grown(v.shape, axes, turn) for v in members} for turn in (0, 1)]
        try:
            results = [
                graph.check_shapes(nodes, trial) for trial in trials if is_wanted and members
            ]
        except InputError:
            continue
        for value, shape in declared.items() if results else ():
            for axis, size in enumerate(shape):
                seen = [size, *(result.get(value, shape)[axis] for result in results)]
                if len(set(seen)) > 1:
                    like = (
                        n
                        for n, own in axes.items()
                        if seen == [s[members[0]][own] for s in (declared, *trials)]
                    )
                    is_first = sizes[value][axis] == size
                    sizes[value][axis] = (
                        is_first and next(like, None)
                    ) or f"{value.name}_axis{axis}"
    return sizes


def _grown(shape: Shape, axes: dict[str, int], turn: int) -> Shape:
    growth = {axis: _GROWTH[name][turn] for name, axis in axes.items()}
    return tuple(size + growth.get(axis, 0) for axis, size in enumerate(shape))
