"""BMXNet: the Q operators of version 1, and the small ones that version 2 builds layers from."""

from typing import Any

from netwright.findings import note, warn
from netwright.formats.mxnet.layers import (
    CONVOLUTIONS,
    add_weighted,
    convolution_options,
    dense_options,
)
from netwright.formats.mxnet.symbol import Node
from netwright.formats.mxnet.translation import NodeContext, translates

_ACTIVATION_WINDOW = 0.5
_COUNTING = {"count": True, "window": None, "weight_window": None, "plain_gradient": True}
_UPDATE_MODES = {name: name for name in ("bb", "bf", "ff")}
_SCALINGS = {name: name for name in ("none", "forward", "backward")}
_CANCEL = "_contrib_gradcancel"
PRODUCTS = (*CONVOLUTIONS, "FullyConnected")


@translates("QActivation")
def _q_activation(ctx: NodeContext) -> None:
    bits = ctx.node.get("act_bit", 1)
    window = _ACTIVATION_WINDOW if bits == 1 else None
    only = ctx.node.flag("backward_only")
    ctx.add("quantize", bits=bits, window=window, gradient_only=only)


@translates("QConvolution", "QConvolution_v1", "QFullyConnected")
def _q_layer(ctx: NodeContext) -> None:
    node = ctx.node
    is_dense = ctx.node.op == "QFullyConnected"
    is_packed = node.flag("binarized_weights_only")
    bits = {"input_bits": node.get("act_bit", 1), "weight_bits": node.get("weight_bit", 1)}
    bits = dict.fromkeys(bits, 1) if is_packed else bits
    is_binary = set(bits.values()) == {1}
    mode = node.choice("gradient_update_mode", _UPDATE_MODES, "bf")
    scaling = node.choice("scaling_mode", _SCALINGS, "none")
    scaling = scaling if is_binary and not is_packed else "none"
    if mode == "bb" and not is_packed:
        message = (
            "gradient_update_mode bb overwrites the real weights at each step, so they hardly learn"
        )
        warn("as-original", message, node.location, layer=node.name, fix="use bf")
    elif "gradient_update_mode" not in node.options and not is_packed:
        message = (
            "it names no gradient_update_mode and trains as bf; BMXNet's bb would hardly learn"
        )
        note("original-fault", message, node.location, layer=node.name)

    back = "scaled" if mode == "bf" and scaling != "none" else "quantized"
    options = _COUNTING | bits | {"count": is_binary, "overwrite": mode == "bb"}
    options["backward_weights"] = "real" if mode == "ff" else back
    options["scale"] = "tensor" if scaling == "forward" else "none"
    if not is_dense:  # it pads with zeros and then takes signs
        options |= {"backward_input": "real", "pad_value": int(bits["input_bits"] == 1)}
    _add(ctx, options, is_dense=is_dense, is_packed=is_packed)


@translates("BinaryInferenceConvolution", "BinaryInferenceFullyConnected")
def _packed_layer(ctx: NodeContext) -> None:
    _add(ctx, _COUNTING, is_dense=ctx.node.op.endswith("Connected"), is_packed=True)


def _add(ctx: NodeContext, options: dict[str, Any], *, is_dense: bool, is_packed: bool) -> None:
    kind, shape_options = _binary_kind(ctx.node, is_dense=is_dense, no_bias=True)
    add_weighted(ctx, kind, options | shape_options | {"packed": is_packed})
    if is_packed:
        ctx.net.layers[-1]["params"]["weight"]["lr_scale"] = 0


def _binary_kind(node: Node, *, is_dense: bool, no_bias: bool) -> tuple[str, dict[str, Any]]:
    if is_dense:
        return "binary_dense", dense_options(node, no_bias=no_bias)
    cudnn = not node.flag("cudnn_off")
    return "binary_conv", convolution_options(node, no_bias=no_bias) | {"cudnn": cudnn}


@translates("det_sign", "approx_sign")
def _sign(ctx: NodeContext) -> None:
    ctx.add("quantize", window=None, tent=ctx.node.op == "approx_sign")


@translates(_CANCEL)
def _cancel(ctx: NodeContext) -> None:
    ctx.add("quantize", window=ctx.node.get("threshold", 1.0), gradient_only=True)


@translates("round_ste")
def _round(ctx: NodeContext) -> None:
    ctx.add("round")


def signed_weight(node: Node) -> list[Node]:
    """Return the nodes from the weight's sign to its variable, or [] if `node` is not binary.

    A binary node is a product of signs with the signs of a variable.
    """
    if node.op not in PRODUCTS or len(node.inputs) < 2 or not _is_signs(node.inputs[0][0]):
        return []
    chain = [node.inputs[1][0]]
    while chain[-1].inputs and chain[-1].op == ("det_sign", _CANCEL, "")[len(chain) - 1]:
        chain.append(chain[-1].inputs[0][0])
    return chain if len(chain) > 1 and chain[-1].is_variable else []


def _is_signs(node: Node) -> bool:
    while node.inputs and (
        node.op == "Flatten" or (node.op == "Pad" and node.get("constant_value") in (1, -1))
    ):
        node = node.inputs[0][0]
    return node.op in ("det_sign", "approx_sign")


def add_signed_product(ctx: NodeContext, chain: list[Node]) -> None:
    """Translate version 2's nodes for a binary layer to the one that the XNOR kernels can run."""
    node = ctx.node
    is_dense = ctx.node.op == "FullyConnected"
    window = chain[1].get("threshold", 1.0) if chain[1].op == _CANCEL else None
    kind, options = _binary_kind(node, is_dense=is_dense, no_bias=False)
    options |= {} if is_dense else {"pad_value": 0}
    x = ctx.value(0)
    bias = ctx.tensors(2, "bias") if options["bias"] else {}
    params = {"weight": ctx.tensor(chain[-1], "weight")} | bias
    ctx.add(kind, [x], params=params, window=None, weight_window=window, **options)
