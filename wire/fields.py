"""Helpers that make a decoding error name the field it came from."""

import enum
from collections.abc import Callable, Sequence, Sized
from typing import Any, Generic, TypeVar

from evenhand.model.errors import EvenhandError, invalid

MAX_ITEMS = 10_000
MAX_IDS = 100_000

_Message = TypeVar("_Message")
_Value = TypeVar("_Value")
_Member = TypeVar("_Member", bound=enum.Enum)


def read_field(field: str, read: Callable[[_Message], _Value], message: _Message) -> _Value:
    try:
        return read(message)
    except EvenhandError as error:
        raise error.within(field) from None


def check_length(field: str, items: Sized, maximum: int) -> None:
    """Run before decoding, so that a huge call is refused quickly."""
    if len(items) > maximum:
        raise invalid(field, f"has {len(items)} items; the maximum is {maximum}")


def read_texts(field: str, texts: Sequence[str], maximum: int = MAX_IDS) -> list[str]:
    check_length(field, texts, maximum)
    return list(texts)


def read_list(
    field: str, read: Callable[[_Message], _Value], messages: Sequence[_Message], maximum: int = MAX_ITEMS
) -> list[_Value]:
    check_length(field, messages, maximum)
    values: list[_Value] = []
    try:
        for message in messages:
            values.append(read(message))
    except EvenhandError as error:
        raise error.within(f"{field}[{len(values)}]") from None
    return values


class EnumCodec(Generic[_Member]):
    """Pairs a model enum with a protobuf enum by name. Unknown numbers read as `default`, if there is one."""

    def __init__(self, members: type[_Member], proto: Any, prefix: str, default: _Member | None = None) -> None:
        known = dict(proto.items())
        self._numbers = {
            member.name: known.get(prefix + member.name, 0) if member is default else known[prefix + member.name]
            for member in members
        }
        self._members = {number: members[name] for name, number in self._numbers.items()}
        self._default = default

    def number(self, member: _Member) -> Any:
        return self._numbers[member._name_]

    def member(self, field: str, number: int) -> _Member:
        member = self._members.get(number, self._default)
        if member is None:
            raise invalid(field, f"{number} is not one of its values" if number else "is missing")
        return member
