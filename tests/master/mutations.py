"""Spoils sound protobuf messages, a field at a time, so that they get past the first check."""

from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import strategies as st

_WORDS = [
    "",
    "*",
    "a/b",
    "a//b",
    "..",
    "cpus",
    "mem",
    "gpus",
    "ports",
    "t",
    "a1",
    "raw",
    "(",
    "<script>",
    "é\n\0",
    "x" * 300,
]
_EDGES = [0, 1, 2, 999, 1000, 65536, 2**31 - 1]
_SIGNED = st.sampled_from([*_EDGES, -1, -(2**63), 2**63 - 1])
_VALUES = {
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_DOUBLE: st.sampled_from([0.0, -1.0, 1e-300, 0.5, 60.0, 1e308, float("inf"), float("nan")]),
    Field.CPPTYPE_ENUM: st.sampled_from([*range(13), 99]),
    Field.CPPTYPE_INT32: st.sampled_from([*_EDGES, -1]),
    Field.CPPTYPE_UINT32: st.sampled_from([*_EDGES, 2**32 - 1]),
    Field.CPPTYPE_INT64: _SIGNED,
    Field.CPPTYPE_UINT64: st.sampled_from([*_EDGES, 2**64 - 1]),
}


def spoiled(data, message, live_ids):
    """A copy with up to three fields changed, at any depth."""
    copy = type(message)()
    copy.CopyFrom(message)
    for _ in range(data.draw(st.integers(0, 3))):
        _spoil(data.draw, copy, st.sampled_from([*_WORDS, *live_ids]) | st.text(max_size=5))
    return copy


def _spoil(draw, message, texts):
    fields, present = message.DESCRIPTOR.fields, [field for field, _ in message.ListFields()]
    if not fields:
        message.SetInParent()
        return
    field = draw(st.sampled_from([*present, *present, *fields]))
    part = getattr(message, field.name)
    if field.message_type is not None and field.message_type.GetOptions().map_entry:
        key, value = draw(texts), field.message_type.fields_by_name["value"]
        if value.message_type is not None:
            _spoil(draw, part[key], texts)
        else:
            part[key] = _value(draw, value, texts)
    elif field.message_type is not None and field.is_repeated:
        if not part or draw(st.booleans()):
            part.append(part[0] if part else message_factory.GetMessageClass(field.message_type)())
        _spoil(draw, part[-1], texts)
    elif field.message_type is not None:
        _spoil(draw, part, texts)
    elif field.is_repeated:
        part.append(_value(draw, field, texts))
    else:
        setattr(message, field.name, _value(draw, field, texts))


def _value(draw, field, texts):
    return draw(st.binary(max_size=20) if field.type == Field.TYPE_BYTES else _VALUES.get(field.cpp_type, texts))
