"""MXNet's arithmetic and its operators on shapes."""

import math
from collections.abc import Callable
from typing import Any

from netwright.formats.mxnet.translation import Given, translates, value_name
from netwright.spec.types import FLOAT32_MAX

_UNARY: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("abs", "exp", "log", "relu", "sigmoid", "softsign", "tanh")},
    **{name: ("identity", {}) for name in ("_copy", "identity")},
    **{name: ("identity", {"detach": 0}) for name in ("BlockGrad", "stop_gradient")},
    **{name: ("flatten", {}) for name in ("Flatten", "flatten")},
    **{
        name: ("power", {"power": p})
        for name, p in [("square", 2), ("sqrt", 0.5), ("rsqrt", -0.5), ("reciprocal", -1)]
    },
    "negative": ("power", {"scale": -1}),
}
_BINARY: dict[str, tuple[str, dict[str, Any]]] = {
    "elemwise_add _plus _Plus _add add_n ElementWiseSum broadcast_add broadcast_plus": ("add", {}),
    "elemwise_sub _minus _Minus _sub broadcast_sub broadcast_minus": ("add", {"factors": [1, -1]}),
    "elemwise_mul _mul _Mul broadcast_mul": ("product", {}),
    "elemwise_div _div _Div broadcast_div": ("quotient", {}),
    "_maximum _Maximum broadcast_maximum": ("maximum", {}),
}
_WITH_SCALAR: dict[str, Callable[[float], tuple[str, dict[str, Any]]]] = {
    "Plus": lambda s: ("power", {"shift": s}),
    "Minus": lambda s: ("power", {"shift": -s}),
    "RMinus": lambda s: ("power", {"scale": -1, "shift": s}),
    "Mul": lambda s: ("power", {"scale": s}),
    "Div": lambda s: ("power", {"scale": 1 / s if s else math.inf}),
    "RDiv": lambda s: ("power", {"scale": 1 / s, "power": -1} if s else {"scale": 0}),
    "Power": lambda s: ("power", {"power": s}),
    "Maximum": lambda s: ("clip", {"low": s, "high": FLOAT32_MAX}),
    "Minimum": lambda s: ("clip", {"low": -FLOAT32_MAX, "high": s}),
}
_JOINS = {op: meaning for ops, meaning in _BINARY.items() for op in ops.split()}
_SCALARS = {
    op: rule
    for name, rule in _WITH_SCALAR.items()
    for op in (f"_{name}Scalar", f"_{name.lower()}_scalar")
}


@translates(*_UNARY)
def _unary(given: Given) -> None:
    kind, options = _UNARY[given.node.op]
    given.add(kind, given.values(1), **options)


@translates(*_JOINS)
def _join(given: Given) -> None:
    kind, options = _JOINS[given.node.op]
    inputs = given.values(None if given.node.op in ("add_n", "ElementWiseSum") else 2)
    if len(inputs) == 1:
        given.add("identity")
    else:  # of equal values MXNet's maximum takes the first, and ours the second
        order = -1 if kind == "maximum" else 1
        given.add(kind, inputs[::order], broadcast=given.node.op.startswith("broadcast"), **options)


@translates(*_SCALARS)
def _with_scalar(given: Given) -> None:
    kind, options = _SCALARS[given.node.op](given.node.number("scalar"))
    given.node.get("is_int")
    given.add(kind, **options)


@translates("Cast", "cast", "amp_cast")
def _cast(given: Given) -> None:
    """Everything is computed in float32."""
    given.node.choice("dtype", dict.fromkeys(["float16", "float32", "float64"]))
    given.add("identity")


@translates("clip")
def _clip(given: Given) -> None:
    given.add("clip", low=given.node.need("a_min"), high=given.node.need("a_max"))


@translates("mean", "sum", "max")
def _reduction(given: Given) -> None:
    node, axes, exclude = given.node, given.node.sizes("axis", []), given.node.flag("exclude")
    given.add(
        "reduce",
        mode=node.op,
        axis=0,
        axes=axes,
        exclude=exclude and bool(axes),
        keep=node.flag("keepdims"),
    )


@translates("Concat", "concat")
def _concat(given: Given) -> None:
    given.add("concat", given.values(), axis=given.node.get("dim", 1))


@translates("SliceChannel", "split")
def _split(given: Given) -> None:
    node, axis, count = given.node, given.node.number("axis", 1), given.node.sizes("num_outputs")[0]
    if not count or not 0 < count <= 100_000:
        raise node.fault(f"it cannot have {count} outputs")
    names = [value_name(node, output) for output in range(count)]
    squeezes = node.flag("squeeze_axis")
    parts = [f"{name}/part" for name in names] if squeezes else names
    given.add("slice", axis=axis, outputs=parts)
    for name, part in zip(names, parts, strict=True) if squeezes else ():
        given.add("reshape", [part], name=name, shape=[], axis=axis - (axis < 0), axes=1)


@translates("Reshape", "reshape")
def _reshape(given: Given) -> None:
    """Old files give a `target_shape`, in which 0 takes what is left."""
    node = given.node
    old = [size or -1 for size in node.sizes("target_shape", [])]
    keeps_batch = node.flag("keep_highest")
    shape = node.get("shape") or ([0, *old[1:]] if keeps_batch else old) or node.need("shape")
    given.add("reshape", shape=shape, reverse=node.flag("reverse"))


@translates("expand_dims")
def _expand_dims(given: Given) -> None:
    given.add("reshape", shape=[1], axis=given.node.need("axis"), axes=0)


@translates("transpose")
def _transpose(given: Given) -> None:
    given.add("permute", order=given.node.get("axes"))


@translates("SwapAxis", "swapaxes")
def _swap_axes(given: Given) -> None:
    first, second = (given.node.sizes(name, [0])[0] for name in ("dim1", "dim2"))
    if not 0 <= min(first, second) <= max(first, second) < 32:
        raise given.node.fault("only axes counted from the first can be swapped", "unsupported")
    swap = {first: second, second: first}
    given.add("permute", order=[swap.get(axis, axis) for axis in range(max(swap) + 1)])


@translates("slice_axis")
def _slice_axis(given: Given) -> None:
    node = given.node
    given.add(
        "narrow", axes=node.need("axis"), starts=node.get("begin", 0), stops=[node.get("end")]
    )


@translates("slice")
def _slice(given: Given) -> None:
    node, starts = given.node, given.node.sizes("begin")
    if not set(node.sizes("step", [])) <= {None, 1}:
        raise node.fault("a slice with a step is not supported", "unsupported")
    given.add("narrow", axes=list(range(len(starts))), starts=starts, stops=node.sizes("end"))


@translates("Crop")
def _crop(given: Given) -> None:
    node = given.node
    offset = node.sizes("offset", [0, 0])
    size = node.sizes("h_w", [0, 0])
    centre = node.flag("center_crop")
    if len(node.inputs) > 1:
        given.add("crop_like", given.values(), offset=offset, centre=centre)
    elif centre:
        given.add("crop", size=size, acts_as="test")
    else:
        given.add(
            "narrow",
            axes=[2, 3],
            starts=offset,
            stops=list(map(sum, zip(offset, size, strict=False))),
        )


@translates("Pad", "pad")
def _pad(given: Given) -> None:
    node, widths = given.node, given.node.sizes("pad_width")
    if any(widths[:4]):
        raise node.fault("the first four entries of pad_width should be 0")
    given.add(
        "pad",
        before=widths[4::2],
        after=widths[5::2],
        mode=node.need("mode"),
        value=node.get("constant_value", 0),
    )
