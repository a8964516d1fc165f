"""Reads JSON as leniently as Mesos does.

Unknown fields and nulls are passed over, numbers and booleans may be quoted, and a lone value stands for a list of one.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any

from evenhand.model.errors import EvenhandError, invalid, quoted

_LONGEST_NUMBER = 64


class Fields:
    """A JSON object. Errors name the field by its whole path. A reader without a default requires its field."""

    __slots__ = ("_values", "path")

    def __init__(self, values: object, path: str = "") -> None:
        if not isinstance(values, dict):
            raise invalid(path, f"must be a JSON object, not {quoted(values)}")
        self._values: dict[str, Any] = values
        self.path = path

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        try:
            return cls(json.loads(body))
        except (ValueError, RecursionError):
            raise invalid("", "the body is not valid JSON") from None

    def __contains__(self, name: str) -> bool:
        return self._values.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in self._values.items() if value is not None)

    def raw(self, name: str) -> object:
        return self._values.get(name)

    def is_filled(self, name: str) -> bool:
        """Whether the field is in use. Some clients send an empty list or object for what they do not use."""
        return self._values.get(name) not in (None, "", [], {})

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names the field in errors of the model's own checks, which do not know where a value came from."""
        try:
            yield
        except EvenhandError as error:
            raise (error.within(self.path) if self.path else error) from None

    def child(self, name: str, *, required: bool = False) -> "Fields":
        return Fields(self._get(name, None if required else {}), self.path_of(name))

    def children(self, name: str) -> list["Fields"]:
        return [Fields(value, path) for path, value in self._items(name)]

    def text(self, name: str, default: str | None = None) -> str:
        return _text(self.path_of(name), self._get(name, default))

    def texts(self, name: str) -> list[str]:
        return [_text(path, value) for path, value in self._items(name)]

    def id(self, name: str, default: str | None = None) -> str:
        """Mesos wraps each id as `{"value": ID}`."""
        return self.child(name, required=default is None).text("value", default)

    def flag(self, name: str, default: bool | None = None) -> bool:
        value = self._get(name, default)
        if not isinstance(value, bool) and value not in ("true", "false"):
            raise invalid(self.path_of(name), f"must be true or false, not {quoted(value)}")
        return value in (True, "true")

    def number(self, name: str, default: float | None = None) -> float:
        value = self._get(name, default)
        with contextlib.suppress(ValueError, OverflowError):
            if _may_be_number(value) and not math.isnan(number := float(value)):
                return number
        raise invalid(self.path_of(name), f"must be a number, not {quoted(value)}")

    def whole(self, name: str, default: int | None = None) -> int:
        value = self._get(name, default)
        with contextlib.suppress(ValueError):
            if _may_be_number(value) and not isinstance(value, float):
                return int(value)
        if not (number := self.number(name, default)).is_integer():
            raise invalid(self.path_of(name), f"must be a whole number, not {quoted(value)}")
        return int(number)

    def _get(self, name: str, default: object) -> Any:
        value = self._values.get(name)
        if value is None and default is None:
            raise invalid(self.path_of(name), "is required")
        return default if value is None else value

    def _items(self, name: str) -> list[tuple[str, Any]]:
        values, path = self._get(name, []), self.path_of(name)
        listed = values if isinstance(values, list) else [values]
        return [(f"{path}[{index}]", value) for index, value in enumerate(listed) if value is not None]


def _may_be_number(value: object) -> bool:
    return len(value) <= _LONGEST_NUMBER if isinstance(value, str) else type(value) in (int, float)


def _text(path: str, value: object) -> str:
    if not isinstance(value, str):
        raise invalid(path, f"must be text, not {quoted(value)}")
    return value
