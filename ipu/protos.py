"""Protobuf message classes from descriptors, with no generated code."""

from __future__ import annotations

from typing import Any

from google.protobuf import message_factory


def message_class(pool: Any, name: str) -> Any:
    descriptor = pool.FindMessageTypeByName(name)
    if hasattr(message_factory, "GetMessageClass"):
        return message_factory.GetMessageClass(descriptor)
    factory: Any = message_factory.MessageFactory(pool)  # protobuf 3.20, which optimum-graphcore needs
    return factory.GetPrototype(descriptor)
