"""MXNet's layers: those with weights or windows, activations, and the softmax that is a loss."""

import math
from typing import Any

from netwright.findings import note
from netwright.formats.mxnet.symbol import Node
from netwright.formats.mxnet.translation import Given, Net, translates

CONVOLUTIONS = ("Convolution", "Convolution_v1")
_ACTIVATIONS = {
    "relu": "relu",
    "sigmoid": "sigmoid",
    "tanh": "tanh",
    "softrelu": "softplus",
    "softsign": "softsign",
}


def _require_channels_first(node: Node) -> None:
    if node.get("layout", "NCHW") not in ("NCW", "NCHW", "NCDHW"):
        raise node.fault(f"the layout {node.get('layout')} is not supported", "unsupported")


def convolution_options(node: Node, *, no_bias: bool) -> dict[str, Any]:
    _require_channels_first(node)
    return {
        "filters": node.need("num_filter"),
        "kernel": node.need("kernel"),
        "stride": node.get("stride", 1),
        "pad": node.get("pad", 0),
        "dilation": node.get("dilate", 1),
        "groups": node.get("num_group", 1),
        "bias": not node.flag("no_bias", no_bias),
    }


def dense_options(node: Node, *, no_bias: bool) -> dict[str, Any]:
    axis = 1 if node.flag("flatten", True) else -1
    return {
        "units": node.need("num_hidden"),
        "bias": not node.flag("no_bias", no_bias),
        "axis": axis,
    }


def add_weighted(given: Given, kind: str, options: dict[str, Any]) -> None:
    """The weight may be a variable, or a value that is computed from one."""
    inputs, bias = [given.value(0)], given.tensors(2, "bias") if options["bias"] else {}
    if kind in ("conv", "dense") and not given.source(1)[0].is_variable:
        given.add(kind, [*inputs, given.value(1)], params=bias, **options)
    else:
        given.add(kind, inputs, params=given.tensors(1, "weight") | bias, **options)


@translates(*CONVOLUTIONS)
def _convolution(given: Given) -> None:
    options = convolution_options(given.node, no_bias=False)
    add_weighted(given, "conv", options | {"cudnn": not given.node.flag("cudnn_off")})


@translates("Deconvolution")
def _deconvolution(given: Given) -> None:
    node, size = given.node, given.node.sizes("target_shape", [])
    shaping = {"extra": node.get("adj", 0), "size": size if any(size) else []}
    add_weighted(given, "deconv", convolution_options(node, no_bias=True) | shaping)


@translates("FullyConnected")
def _fully_connected(given: Given) -> None:
    add_weighted(given, "dense", dense_options(given.node, no_bias=False))


@translates("BatchNorm", "BatchNorm_v1")
def _batch_norm(given: Given) -> None:
    node, x = given.node, given.value(0)
    if len(node.inputs) == 3:  # up to 0.8 the statistics were not listed
        node.inputs += [
            (Node("null", f"{node.name}_moving_{s}", {}, node.location), 0) for s in ("mean", "var")
        ]
    if node.flag("output_mean_var"):
        raise node.fault("output_mean_var is not supported", "unsupported")
    params = given.tensors(1, "weight", "bias", "mean", "variance")
    is_fixed = node.flag("fix_gamma", True)
    params["weight"] |= {"lr_scale": 0} if is_fixed else {}
    given.add(
        "batch_norm",
        [x],
        params=params,
        epsilon=node.get("eps", 1e-3),
        momentum=round(1 - node.number("momentum", 0.9), 12),
        axis=node.get("axis", 1),
        fixed_weight=is_fixed,
        unbiased=False,
        acts_as="test" if node.flag("use_global_stats") else None,
    )


@translates("Pooling", "Pooling_v1")
def _pooling(given: Given) -> None:
    node = given.node
    _require_channels_first(node)
    mode = node.choice("pool_type", {name: name for name in ("max", "avg", "sum")}, "max")
    window = {
        "kernel": node.get("kernel"),
        "stride": node.get("stride", 1),
        "pad": node.get("pad", 0),
    }
    window["rounding"] = node.choice(
        "pooling_convention", {"valid": "floor", "full": "ceil"}, "valid"
    )
    counting: dict[str, Any] = {"count_padding": node.flag("count_include_pad", True)}
    node.get("p_value")  # for a type that is refused
    if not node.flag("global_pool"):
        given.add(f"{mode}_pool", outside="keep", **window, **(counting if mode == "avg" else {}))
    elif mode == "sum":
        given.add("reduce", axis=2, keep=True)
    else:
        given.add("global_pool", mode=mode)


@translates("Activation")
def _activation(given: Given) -> None:
    given.add(given.node.choice("act_type", _ACTIVATIONS))


@translates("LeakyReLU")
def _leaky_relu(given: Given) -> None:
    node, slope = given.node, given.node.get("slope", 0.25)
    middle = (node.number("lower_bound", 0.125) + node.number("upper_bound", 0.334)) / 2
    kinds = {
        "leaky": ("relu", {"slope": slope}),
        "elu": ("elu", {"alpha": slope}),
        "rrelu": ("relu", {"slope": middle}),
    }
    kind, options = node.choice(
        "act_type", kinds | {k: (k, {}) for k in ("prelu", "selu", "gelu")}, "leaky"
    )
    if node.get("act_type") == "rrelu":
        note(
            "no-effect", "its slope is the mean one in training too", node.location, layer=node.name
        )
    x = given.value(0)
    if kind == "prelu":
        options = {
            "shared": given.source(1)[0].get("__shape__") == [1],
            "params": given.tensors(1, "weight"),
        }
    given.add(kind, [x], **options)


@translates("Dropout")
def _dropout(given: Given) -> None:
    node = given.node
    if node.get("axes"):
        raise node.fault("dropout along axes is not supported", "unsupported")
    acts_as = node.choice("mode", {"training": None, "always": "train"}, "training")
    given.add("dropout", ratio=node.get("p", 0.5), acts_as=acts_as)


@translates("LRN")
def _lrn(given: Given) -> None:
    get = given.node.get
    given.add(
        "lrn",
        size=given.node.need("nsize"),
        alpha=get("alpha", 1e-4),
        beta=get("beta", 0.75),
        k=get("knorm", 2),
    )


@translates("L2Normalization")
def _l2_normalization(given: Given) -> None:
    over = given.node.choice(
        "mode", {"instance": "sample", "channel": "channels", "spatial": "space"}, "instance"
    )
    given.add("l2_norm", over=over, affine=False, epsilon=given.node.get("eps", 1e-10))


@translates("UpSampling")
def _upsampling(given: Given) -> None:
    node, factor = given.node, given.node.number("scale")
    filters = node.get("num_filter")
    join = node.choice("multi_input_mode", {"concat": "concat", "sum": "add"}, "concat")
    if node.choice("sample_type", {"nearest": False, "bilinear": True}):
        window = {
            "kernel": 2 * factor - factor % 2,
            "stride": factor,
            "pad": math.ceil((factor - 1) / 2),
        }
        add_weighted(
            given, "deconv", {"filters": filters, "groups": filters, "bias": False, **window}
        )
    elif len(node.inputs) < 2:
        given.add("upsample", factor=factor)
    else:
        first = given.step("upsample", "0", factor=factor)
        others = [
            given.step("upsample", str(i), [given.value(i), first])
            for i in range(1, len(node.inputs))
        ]
        given.add(join, [first, *others])


@translates("softmax")
def _softmax(given: Given) -> None:
    node, x = given.node, given.value(0)
    if (temperature := node.number("temperature", 1)) != 1:
        x = given.step("power", "tempered", scale=1 / temperature if temperature else math.inf)
    node.get("dtype")
    given.add("softmax", [x], axis=node.get("axis", -1))


@translates("SoftmaxActivation")
def _softmax_activation(given: Given) -> None:
    given.add("softmax", axis=given.node.choice("mode", {"instance": -1, "channel": 1}, "instance"))


@translates("SoftmaxOutput", "Softmax")
def _softmax_output(given: Given) -> None:
    """It gives probabilities and is a loss too. The optimizer divides by the batch size again."""
    node = given.node
    is_multi, preserves = node.flag("multi_output"), node.flag("preserve_shape")
    axis = 1 if is_multi else -1 if preserves else None
    if node.flag("out_grad"):
        raise node.fault("out_grad is not supported", "unsupported")
    divisors = {
        "null": ["all" if is_multi else "samples"],
        "batch": ["all", "samples"],
        "valid": ["counted", "samples"],
    }
    given.add("softmax", axis=axis)
    batch = list(given.net.inputs)[:1] if _may_change_batch(given.net) else []
    given.step(
        "cross_entropy",
        "loss",
        [given.value(0), given.value(1), *batch],
        axis=axis,
        gradient_scale=node.get("grad_scale", 1),
        gradient_divisors=node.choice("normalization", divisors, "null"),
        gradient_smoothing=_smoothing(node),
        **_ignoring(node),
    )


def _may_change_batch(net: Net) -> bool:
    """Whether a layer so far may give another number of rows than the batch has samples."""
    return any(
        layer["type"] in ("reshape", "permute")
        or (layer["type"] in ("concat", "slice") and layer["axis"] == 0)
        for layer in net.layers
    )


def _smoothing(node: Node) -> Any:
    alpha = node.get("smooth_alpha", 0)
    if alpha and node.flag("multi_output"):
        message = "with multi_output, smooth_alpha does nothing, as in MXNet"
        note("no-effect", message, node.location, layer=node.name)
        return 0
    return alpha


def _ignoring(node: Node) -> dict[str, Any]:
    """`normalization=valid` leaves `ignore_label` out of its count even without `use_ignore`."""
    label = node.get("ignore_label", -1)
    if node.flag("use_ignore"):
        return {"ignore_label": label}
    return (
        {"uncounted_label": label} if node.get("normalization") == "valid" and label != -1 else {}
    )
