import enum
import functools
import re
from dataclasses import dataclass
from typing import NamedTuple

import pytest

from tests.compatibility import commands, names, outputs, surface


@pytest.fixture(scope="module")
def present():
    return surface.describe()


def test_the_product_is_as_promised(present):
    """One test, so that one process pays for the cluster."""
    found = surface.breaks(surface.recorded(), present)
    assert not found, "\n".join(["This breaks a promise; see docs/compatibility.md.", *found])


def test_the_promised_commands_and_flags_exist():
    helps = functools.cache(lambda command: commands.run(*command.split(), "--help"))
    promised = re.findall(r"(?m)^command (.*): (-[\w-]+)(?: VALUE)?$", surface.RECORD.read_text())
    assert [(command, flag) for command, flag in promised if flag not in re.findall(r"-[\w-]+", helps(command))] == []


@pytest.mark.parametrize(
    ("now", "is_kept"),
    [
        ("(a, b=1, c=2, *, key=None)", True),
        ("(a, b=1, *, new=0, key=None)", True),
        ("(a=0, b=1, key=None)", True),
        ("(a, b=1, *more, key=None, **others)", True),
        ("(a, b=1)", False),
        ("(a, b=2, *, key=None)", False),
        ("(a, b, *, key=None)", False),
        ("(first, b=1, *, key=None)", False),
        ("(a, c=0, b=1, *, key=None)", False),
        ("(a, *, b=1, key=None)", False),
        ("(a, /, b=1, *, key=None)", False),
        ("(a, b=1, *, key=None, needed)", False),
        (" async(a, b=1, *, key=None)", False),
    ],
)
def test_a_signature_must_take_every_earlier_call(now, is_kept):
    assert (surface.breaks(["python p.f(a, b=1, *, key=None)"], [f"python p.f{now}"]) == []) == is_kept


def test_keys_may_be_added_but_not_removed():
    before = list(outputs.json_lines("`list`", [{"id": 1, "update": {"done": 1, "total": 2}, "used": {"cpus": 1}}]))
    assert before == ["json `list`[] has id, update, used", "json .update has done, total"]
    assert surface.breaks(before, [before[0], "json .update has done, parked, total"]) == []
    assert surface.breaks(before, [before[0], "json .update has done"]) == [
        "gone: json .update has done, total\n now: json .update has done"
    ]


def test_a_command_may_demand_less_but_not_more():
    optional = ["command run", "command run: --role VALUE"]
    required = [*optional, "command run: requires --role VALUE"]
    assert surface.breaks(required, optional) == []
    assert surface.breaks([], required) == []
    assert surface.breaks(optional, required) == ["new: command run: requires --role VALUE"]
    assert surface.breaks(optional, ["command run", "command run: --role"]) == ["gone: command run: --role VALUE"]


def test_python_names_are_described_with_all_that_a_program_can_use():
    class Size(enum.Enum):
        SMALL = "small"

    @dataclass
    class Order:
        item: str
        size: Size = Size.SMALL

        async def send(self, *, tries=3): ...

        def _check(self): ...

    class Pair(NamedTuple):
        left: int
        right: int

    assert [line for kind in (Size, Order, Pair) for line in names.object_lines(kind.__name__, kind)] == [
        "python Size.SMALL = 'small'",
        "python Order(item, size=Size.SMALL)",
        "python Order.send async(*, tries=3)",
        "python Order has item, size",
        "python Pair(left, right)",
        "python Pair has left, right",
        "python Pair unpacks into 2 items",
    ]
