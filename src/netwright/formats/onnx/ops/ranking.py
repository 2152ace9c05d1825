"""Exporters of ranking."""

from netwright.formats.onnx.builder import END, Builder, exports
from netwright.spec.layers.ranking import ArgMax, TopClasses


def _best(b: Builder, x: str, axis: int, top: int) -> tuple[str, str]:
    """Return the top indices and values. The axis is reversed, since TopK favours low indices."""
    reverse = map(b.ints, ([-1], [-END], [axis], [-1]))
    values, indices = b.several(2, "TopK", b("Slice", x, *reverse), b.ints([top]), axis=axis)
    last = b("Sub", b.sizes(x, axis, axis + 1), b.ints(1))
    return b.as_floats(b("Sub", last, indices)), values


@exports(TopClasses)
def top_classes(layer: TopClasses, b: Builder, x: str) -> str:
    return _best(b, b.rows(x), 1, layer.top)[0]


@exports(ArgMax)
def arg_max(layer: ArgMax, b: Builder, x: str) -> str:
    if layer.axis is not None:
        return _best(b, x, layer.axis % b.rank(), layer.top)[layer.values]
    both = _best(b, b.rows(x), 1, layer.top)[: 1 + layer.values]
    return b.reshape(b("Concat", *both, axis=1), [0, *b.node.outputs[0].shape[1:]])
