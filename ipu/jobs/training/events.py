"""Scalars for TensorBoard: a TFRecord file of tensorflow.Event messages.

The usual writers import torch or TensorFlow when they find them, which takes seconds.
"""

from __future__ import annotations

import math
import os
import time
from pathlib import Path
from typing import Any, Mapping

from google.protobuf import descriptor_pb2, descriptor_pool, text_format

from ipu.data.tfrecord import frame
from ipu.files import naming_failures
from ipu.protos import message_class

_SCHEMA = """
name: "event.proto"
message_type {
  name: "Value"
  field { name: "tag" number: 1 type: TYPE_STRING }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT }
}
message_type {
  name: "Summary" field { name: "value" number: 1 label: LABEL_REPEATED type_name: "Value" type: TYPE_MESSAGE }
}
message_type { name: "SessionLog" field { name: "status" number: 1 type: TYPE_INT32 } }
message_type {
  name: "Event"
  field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "file_version" number: 3 type: TYPE_STRING }
  field { name: "summary" number: 5 type_name: "Summary" type: TYPE_MESSAGE }
  field { name: "session_log" number: 7 type_name: "SessionLog" type: TYPE_MESSAGE }
}
"""
_POOL = descriptor_pool.DescriptorPool()
_POOL.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
_Event: Any = message_class(_POOL, "Event")
_START = 1


class EventFile:
    """A new file in `folder`. TensorBoard hides what earlier files hold from `first_step` on."""

    def __init__(self, folder: Path, first_step: int) -> None:
        with naming_failures(folder):
            folder.mkdir(exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._append(file_version="brain.Event:2")
        self._append(step=first_step, session_log={"status": _START})

    def add(self, step: int, group: str, scalars: Mapping[str, float]) -> None:
        """NaN is left out: it is the AP of a size of object that the dataset lacks."""
        values = [{"tag": f"{group}/{name}", "simple_value": x} for name, x in scalars.items() if not math.isnan(x)]
        self._append(step=step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        with naming_failures(self._path), self._path.open("ab") as file:
            file.write(frame(_Event(wall_time=time.time(), **fields).SerializeToString()))
