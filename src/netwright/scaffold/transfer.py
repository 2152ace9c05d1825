"""Transfer learning for a classifier: replacing its head with one for other classes."""

from netwright.findings import input_error
from netwright.model.subgraph import Subgraph, cut
from netwright.model.weights import InitialWeights
from netwright.spec.graph import Graph, Node, Value
from netwright.spec.layers import Layer
from netwright.spec.layers.activation import Sigmoid, Softmax
from netwright.spec.layers.linear import Conv, Dense
from netwright.spec.layers.scoring import CrossEntropy
from netwright.spec.params import Init, Param
from netwright.spec.types import Arrays
from netwright.tasks.class_scores import is_per_image, origin, require_class_scores

_HEAD_LR_SCALE = 10
"""The factor on the new head's learning rate."""


def with_new_head(
    pretrained: InitialWeights, classes: int, labels: str
) -> tuple[Value, list[Layer], Arrays]:
    """Return the net's input, its layers with a new head and a loss, and the other layers' weights.

    The head has `classes` outputs, and the loss reads its labels from the value named `labels`.
    """
    graph = pretrained.model.graph("test")
    scores = _logits(graph)
    nodes, sources = graph.nodes_between((), [scores])
    head = _head(graph, scores)
    if len(sources) != 1:
        raise input_error(
            "unsupported", "only a net with one input can be fine-tuned", graph.job.at()
        )
    pretrained.require(pretrained.fresh(node for node in nodes if node is not head))

    model, arrays = cut(Subgraph(graph, sources, [], nodes, [scores]), pretrained.arrays())
    # Small, so that the first updates do not undo the layers below.
    inits = {"weight": Init(type="normal", std=0.001), "bias": Init(value=0)}
    params = {role: Param(init=inits[role], lr_scale=_HEAD_LR_SCALE) for role in head.slots}
    size = {"units" if isinstance(head.layer, Dense) else "filters": classes}
    layers = [
        layer.with_changes(params=params, **size)
        if layer.name == head.layer.name
        else layer.with_changes(loss_weight=())
        for layer in model.job.layers
    ]
    taken = {layer.name for layer in layers}.union(model.graph("test").shapes)
    loss_name = "loss"
    while loss_name in taken:
        loss_name += "_"
    layers.append(CrossEntropy(name=loss_name, inputs=(scores.name, labels)))
    head_weights = {f"{head.layer.name}.{role}" for role in head.slots}
    kept = {name: array for name, array in (arrays or {}).items() if name not in head_weights}
    return sources[0], layers, kept


def _logits(graph: Graph) -> Value:
    """Return the class scores as they are before any softmax or sigmoid."""
    value = require_class_scores(graph).value
    node = origin(graph, value)
    if not node or not isinstance(node.layer, Softmax | Sigmoid):
        return value
    if not is_per_image(graph, node.inputs[0]):
        message = "it scores each position before they are pooled, so no new head fits there"
        raise node.layer.fault("unsupported", message)
    return node.inputs[0]


def _head(graph: Graph, scores: Value) -> Node:
    """Return the last layer with weights, which has to decide the number of classes."""
    node = graph.weighted_producer(scores)
    if not node or not isinstance(node.layer, Conv | Dense):
        message = "the net does not end in a dense or convolution layer that could be resized"
        raise input_error("unsupported", message, node.layer.at() if node else graph.job.at())
    return node
