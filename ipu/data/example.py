"""tf.train.Example, without TensorFlow."""

from __future__ import annotations

import re
from typing import Any, Mapping

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from google.protobuf.message import DecodeError

from ipu.errors import DataError
from ipu.protos import message_class

_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "Bytes"  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Ints"   field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes"  oneof_index: 0 type: TYPE_MESSAGE }
  field { name: "float" number: 2 type_name: "Floats" oneof_index: 0 type: TYPE_MESSAGE }
  field { name: "int64" number: 3 type_name: "Ints"   oneof_index: 0 type: TYPE_MESSAGE }
}
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" type: TYPE_MESSAGE }
}
message_type {
  name: "Features" field { name: "entries" number: 1 label: LABEL_REPEATED type_name: "Entry" type: TYPE_MESSAGE }
}
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" type: TYPE_MESSAGE } }
"""
# A pool of our own, so that importing TensorFlow beside us causes no clash.
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Example: Any = message_class(_POOL, "Example")
_Bytes: Any = message_class(_POOL, "Bytes")
_DTYPES = {"float": np.float32, "int64": np.int64}


class Features:
    """The features of one record, converted and type-checked as they are asked for."""

    def __init__(self, record: bytes) -> None:
        try:
            entries = _Example.FromString(record).features.entries
        except DecodeError:
            raise DataError("the record is not a tf.Example.") from None
        self.stored = {entry.key: entry.value for entry in entries}

    def values(self, key: str, kind: str) -> Any:
        """A list of bytes, or a float32 or int64 array, according to `kind`. Empty if `key` is absent."""
        feature = self.stored.get(key)
        found = None if feature is None else feature.WhichOneof("kind")
        if found not in (None, kind):
            raise DataError(f"the feature {key!r} holds {found} values, where {kind} values are expected.")
        values = getattr(feature, kind).value[:] if found else []
        return values if kind == "bytes" else np.array(values, _DTYPES[kind])

    def optional(self, key: str, kind: str, default: Any = None) -> Any:
        values = self.values(key, kind)
        if len(values) > 1:
            raise DataError(f"the feature {key!r} holds {len(values)} values, where one is expected.")
        return values[0] if len(values) else default

    def required(self, key: str, kind: str) -> Any:
        value = self.optional(key, kind)
        if value is None:
            raise DataError(f"the record has no {key!r}. Its features are {sorted(self.stored)}.")
        return value

    def text(self, key: str) -> str:
        return self.optional(key, "bytes", b"").decode(errors="replace")

    def source_id(self) -> int | str | None:
        """The stored id as COCO's files spell it: a number if it reads back the same."""
        key = "image/source_id"
        if key in self.stored and self.stored[key].WhichOneof("kind") == "int64":
            return None if (number := self.optional(key, "int64")) is None else int(number)
        text = self.text(key)
        return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,17}", text) else text or None


def parse_example(record: bytes) -> dict[str, Any]:
    """Every feature of a tf.Example, as a list of bytes or a flat float32 or int64 array."""
    features = Features(record)
    kinds = {key: feature.WhichOneof("kind") or "bytes" for key, feature in features.stored.items()}
    return {key: features.values(key, kind) for key, kind in kinds.items()}


def make_example(features: Mapping[str, Any]) -> bytes:
    """Serialise a tf.Example. A value is bytes, text, a list of those, or numbers, which are flattened.

    An empty list counts as a list of bytes; give an empty array for no numbers.
    """
    example = _Example()
    for key, value in features.items():
        feature = example.features.entries.add(key=key).value
        items = [value] if isinstance(value, (bytes, str)) else value
        if isinstance(items, (list, tuple)) and all(isinstance(item, (bytes, str)) for item in items):
            feature.bytes.value.extend(item.encode() if isinstance(item, str) else item for item in items)
        else:
            _store_numbers(feature, key, np.asarray(value))
    return example.SerializeToString()


def _store_numbers(feature: Any, key: str, numbers: np.ndarray) -> None:
    if numbers.dtype.kind == "f":
        # Packed floats are laid out like one string of bytes, which spares a Python float for each.
        feature.float.MergeFromString(_Bytes(value=[numbers.astype("<f4").tobytes()]).SerializeToString())
    elif np.can_cast(numbers.dtype, np.int64):
        feature.int64.value.extend(numbers.astype(np.int64).ravel().tolist())
    else:
        raise DataError(f"make_example: {key!r} has dtype {numbers.dtype}; give bytes, text, floats or int64s.")
