"""Mends text that is not UTF-8.

Go senders can cut a character in half, and the Collector passes that on. Python's protobuf would refuse the whole
request, and with it the spans of every other service in the batch.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message


def with_valid_text(request_class: Any, data: bytes) -> bytes:
    """Raises DecodeError if something else is wrong."""
    request = _lenient_twin(request_class.DESCRIPTOR).FromString(data)
    _mend(request, request_class.DESCRIPTOR)
    return bytes(request.SerializeToString())


def _mend(message: Any, descriptor: Any) -> None:
    for twin, value in message.ListFields():
        field = descriptor.fields_by_number[twin.number]
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in [value] if isinstance(value, Message) else value:
                _mend(inner, field.message_type)
        elif field.type == FieldDescriptor.TYPE_STRING and isinstance(value, bytes):
            setattr(message, field.name, value.decode(errors="replace").encode())


@cache
def _lenient_twin(descriptor: Any) -> Any:
    """The same message, with bytes in place of every string."""
    pool = descriptor_pool.DescriptorPool()
    _add_file(pool, descriptor.file, set())
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(descriptor.full_name))


def _add_file(pool: Any, file: Any, added: set[str]) -> None:
    added.add(file.name)
    for dependency in file.dependencies:
        if dependency.name not in added:
            _add_file(pool, dependency, added)
    definition = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
    messages = list(definition.message_type)
    for message in messages:
        messages += message.nested_type
        for field in message.field:
            if field.type == field.TYPE_STRING:
                field.type = field.TYPE_BYTES
    pool.Add(definition)
