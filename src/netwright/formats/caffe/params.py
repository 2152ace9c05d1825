"""Fillers, multipliers and shared blobs, as the settings of a layer's tensors."""

import math
from collections.abc import Mapping

from netwright.findings import input_error, suggestion
from netwright.formats.proto.schema import Message
from netwright.spec.document import Section

_FANS = {"FAN_IN": "columns", "FAN_OUT": "out", "AVERAGE": "average"}
_FILLERS = ("constant", "uniform", "gaussian", "xavier", "msra", "positive_unitball", "bilinear")
_MULTIPLIERS = {"lr_mult": "lr_scale", "decay_mult": "decay_scale"}


def translate_filler(filler: Message) -> Section:
    """Return a filler as a native `init`."""
    init = Section(filler.location)
    fan = _FANS[filler["variance_norm"]]
    match filler["type"]:
        case "constant":
            filler.into(init, value="value")
        case "uniform":
            filler.into(init, type="type", low="min", high="max")
        case "gaussian":
            filler.into(init, mean="mean", std="std")
            init.update(type="normal", sparse=filler["sparse"] if filler["sparse"] >= 0 else None)
        case "xavier":
            init.update(type="uniform", value=math.sqrt(3), fan=fan)
        case "msra":
            init.update(type="normal", value=math.sqrt(2), fan=fan)
        case "positive_unitball":
            init["type"] = "unit_rows"
        case "bilinear":
            init["type"] = "bilinear"
        case other:
            fix = suggestion(other, _FILLERS)
            raise input_error("bad-value", f"'{other}' is no filler", filler.at("type"), fix=fix)
    return init


class Sharing:
    """The shared blobs. Those of one `param` name are one tensor, owned by its first layer."""

    def __init__(self) -> None:
        self._owners: dict[str, tuple[str, Section, dict[str, float]]] = {}

    def settings(self, conf: Message, name: str, fillers: Mapping[str, Message | None]) -> Section:
        """Return the settings of a layer's tensors, by role.

        `fillers` has the layer's learned blobs in order. None leaves a blob its default
        initialiser.
        """
        params = Section(conf.at("param"))
        stated = conf["param"]
        for position, (role, filler) in enumerate(fillers.items()):
            param = stated[position] if position < len(stated) else None
            settings = Section(param.location if param else conf.location, decay_scale=1)
            params[role] = settings
            if filler:
                settings["init"] = translate_filler(filler)
            if param:
                param.into(settings, lr_scale="lr_mult", decay_scale="decay_mult")
            if (
                param
                and param["name"]
                and (owner := self._owner(param, f"{name}.{role}", settings))
            ):
                is_lax = param["share_mode"] == "PERMISSIVE"
                params[role] = Section(param.location, share=owner, reshape=is_lax)
        return params

    def _owner(self, param: Message, tensor: str, settings: Section) -> str | None:
        """Return the tensor that this one shares. Any sharer's multipliers hold for all."""
        owner, owner_settings, stated = self._owners.setdefault(
            param["name"], (tensor, settings, {})
        )
        for field, key in _MULTIPLIERS.items():
            if field in param and stated.setdefault(field, param[field]) != param[field]:
                message = (
                    f"'{param['name']}' is shared, and has the {field} {stated[field]} elsewhere"
                )
                raise input_error("bad-value", message, param.at(field))
            if field in stated:
                owner_settings[key] = settings[key] = stated[field]
        return None if owner == tensor else owner
