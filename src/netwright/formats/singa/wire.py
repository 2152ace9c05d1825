"""SINGA's binary messages."""

from netwright.formats.proto.wire import PACKED, message_classes

_CLASSES = message_classes(
    Record={
        "shape": (1, "int32*"),
        "label": (2, "int32"),
        "pixel": (3, "bytes"),
        "data": (4, PACKED),
    },
    Blob={"shape": (1, "int32*"), "data": (2, PACKED)},
    Checkpoint={"version": (3, "int32*"), "name": (4, "string*"), "blob": (5, "Blob*")},
)
Record = _CLASSES["Record"]
Checkpoint = _CLASSES["Checkpoint"]
