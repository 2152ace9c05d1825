"""Message classes for binary protocol buffers, built at run time from field tables."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from netwright.formats.contents import Bytes, Contents
from netwright.io.memory_limit import MOST_TENSORS, size_text
from netwright.spec.types import Array

_Field = descriptor_pb2.FieldDescriptorProto

# Packed floats have the wire form of bytes. Reading them as such costs one copy, not one Python
# object per value.
PACKED = "bytes*"
LONGEST = 2**31 - 1
"""The most bytes that a message can have."""


def message_classes(**tables: Mapping[str, tuple[int, str]]) -> dict[str, Any]:
    """Return a class for each table of `field: (number, type)`. A type with `*` is repeated."""
    file = descriptor_pb2.FileDescriptorProto(name="tables.proto", syntax="proto2")
    for name, table in tables.items():
        message = file.message_type.add(name=name)
        for field_name, (number, written) in table.items():
            kind = written.removesuffix("*")
            label = _Field.LABEL_OPTIONAL if kind == written else _Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in tables:
                field.type = _Field.TYPE_MESSAGE
                field.type_name = f".{kind}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in tables
    }


def message_bytes(contents: Contents, expected: str) -> Bytes:
    """Return the bytes of a file that is one message, unless it is too long to be one."""
    if (size := contents.size()) > LONGEST:
        cause = f"it has {size_text(size)}, and a protocol buffer at most {size_text(LONGEST)}"
        raise contents.damaged(expected, cause)
    return contents.read()


def read_message(path: Path, expected: str) -> Bytes:
    """Return the bytes of the message in a file, as `message_bytes` does."""
    return message_bytes(Contents(path), expected)


def unpack_floats(chunks: Any) -> Array:
    """Return the values of a PACKED field. Raises ValueError if its length is no multiple of 4."""
    return np.frombuffer(b"".join(chunks), "<f4")


def pack_floats(values: Array) -> list[bytes]:
    """Return an array as the value of a PACKED field."""
    return [np.asarray(values, "<f4").tobytes()]


def excess(data: bytes, numbers: Collection[int]) -> str | None:
    """Describe the bytes that follow a message's last field of these numbers, if there are any."""
    ends = [stop for number, _, stop in spans(data) if number in numbers and stop <= len(data)]
    if not ends or ends[-1] == len(data):
        return None
    return f"it has {len(data):,} bytes, but its last tensor ends at {ends[-1]:,}"


def spans(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the number, start and end of each length-delimited field that can be made out.

    The last may end beyond the data, which is how a message that was cut short shows where.
    """
    position = 0

    def varint() -> int:
        nonlocal position
        groups: list[int] = []
        for byte in data[position : position + 10]:
            groups.append((byte & 127) << 7 * len(groups))
            if byte < 128:
                break
        position += len(groups)
        return sum(groups)

    for _ in range(MOST_TENSORS):
        number, kind = divmod(varint(), 8)
        if not number:  # the end of the data, or zeros in its place
            return
        if kind == 2:
            length = varint()
            yield number, position, position + length
            position += length
        elif kind == 0:
            varint()
        else:
            position += {1: 8, 5: 4}.get(kind, len(data))
