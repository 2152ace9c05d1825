"""SINGA's `param` entries as the settings of a layer's tensors."""

import math
from collections.abc import Sequence

from netwright.findings import Faults, input_error, suggestion
from netwright.formats.proto.schema import Message
from netwright.formats.singa.checkpoint import plain_name
from netwright.formats.singa.solver import builtin_type
from netwright.spec.document import Section

# Each initialiser's distribution, its fan, and a further factor.
_INITS = {
    "kConstant": ("constant", "none", 1.0),
    "kGaussian": ("normal", "none", 1.0),
    "kUniform": ("uniform", "none", 1.0),
    "kGaussianSqrtFanIn": ("normal", "columns", 1.0),
    "kUniformSqrtFanIn": ("uniform", "columns", math.sqrt(3)),
    "kUniformSqrtFanInOut": ("uniform", "rows_and_columns", 1.0),
}
ROLES = ("weight", "bias", "mean", "variance")
"""The tensors that a built-in layer's `param` entries stand for, in order."""


class Owners:
    """The layer that owns each named parameter."""

    def __init__(self, layers: Sequence[Message], faults: Faults) -> None:
        self._entries: dict[str, tuple[Message, int]] = {}
        for layer in layers:
            for position, param in enumerate(layer["param"]):
                name = plain_name(param["name"])
                first, at = self._entries.setdefault(name, (layer, position))
                is_another = (first["name"], at) != (layer["name"], position)
                if name and is_another and _share_a_phase(first, layer):
                    message = f"the param name '{name}' is already used by layer {first['name']}"
                    location = param.at("name")
                    faults.add(
                        input_error("duplicate-name", message, location, layer=layer["name"])
                    )

    def shared_by(self, param: Message) -> str:
        """Return the tensor at which a chain of `share_from` ends."""
        location = param.at("share_from")
        seen = set()
        while True:
            name = plain_name(param["share_from"])
            if name not in self._entries:
                message = f"share_from names '{name}', which is no param"
                raise input_error(
                    "unknown-name", message, location, fix=suggestion(name, self._entries)
                )
            if name in seen:
                raise input_error("cycle", f"share_from leads back to '{name}'", location)
            seen.add(name)
            layer, position = self._entries[name]
            param = layer["param"][position]
            if not param["share_from"]:
                return f"{layer['name']}.{ROLES[min(position, len(ROLES) - 1)]}"


def _share_a_phase(one: Message, other: Message) -> bool:
    """Return whether two layers can be in one net."""
    phases, others = set(one["include"]), set(other["include"])
    return not (phases and others) or not phases.isdisjoint(others)


def translate_params(layer: Message, roles: Sequence[str], owners: Owners) -> Section:
    """Return the settings of a layer's tensors, by the roles that its `param` entries fill."""
    params = Section(layer.at("param"))
    for role, param in zip(roles, layer["param"], strict=False):
        if param["user_type"] or param["type"] == "kUser":
            raise input_error("unsupported", "a user's C++ param cannot be run", param.location)
        params[role] = settings = Section(param.location)
        if param["share_from"]:
            settings.put("share", owners.shared_by(param), param.at("share_from"))
            continue
        settings["stored_as"] = plain_name(param["name"]) or None
        if role in ("mean", "variance"):
            continue
        param.into(settings, lr_scale="lr_scale", decay_scale="wd_scale")
        if "type" in param["init"] or param["init"]["user_type"]:
            settings["init"] = _init(param["init"], role)
        else:
            settings["pretrained"] = not role.isdigit()  # a plugin starts its own tensors
    return params


def _init(init: Message, role: str) -> Section:
    kind = builtin_type(init, "init")
    draw, fan, factor = _INITS[kind]
    if fan != "none" and role == "bias":
        message = f"{kind} needs a matrix, and this is a bias"
        raise input_error("bad-value", message, init.at("type"))
    section = Section(init.location, type=draw, fan=fan, value=init["value"] * factor)
    return init.into(section, mean="mean", std="std", low="low", high="high")
