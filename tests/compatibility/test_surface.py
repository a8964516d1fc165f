"""Nothing that `promised.txt` lists is lost."""

import dataclasses

import pytest

from tests.compatibility import outputs, surface

ADVICE = "This breaks a promise; see docs/compatibility.md."


def test_python_names_and_parameters():
    assert surface.losses(surface.promises("python"), surface.python_members) == [], ADVICE


def test_commands_and_flags():
    assert surface.losses(surface.promises("command"), surface.command_members) == [], ADVICE


async def test_what_a_running_cluster_shows(tmp_path):
    shown = await outputs.observe(tmp_path)
    assert surface.losses(surface.promises(*outputs.KINDS), shown.get) == [], ADVICE


def test_every_promise_is_of_a_kind_that_is_checked():
    lines = [line for line in surface.PROMISED if line and not line.startswith("#")]
    assert lines == surface.promises("python", "command", *outputs.KINDS)


@dataclasses.dataclass
class Order:
    item: str
    count: int = 1

    async def send(self, address, *, tries=3): ...


@pytest.mark.parametrize(
    ("promise", "is_kept"),
    [
        ("Order(item)", True),
        ("Order(item, count)", True),
        ("Order(count=, item=)", True),
        ("Order has item, send", True),
        ("Order.send async(address, tries=)", True),
        ("Basket", False),
        ("Order()", False),
        ("Order(count, item)", False),
        ("Order(item, gift=)", False),
        ("Order has item, price", False),
        ("Order.send(address)", False),
        ("Order.send async(address, tries)", False),
    ],
)
def test_an_addition_passes_and_a_loss_fails(promise, is_kept):
    assert (surface.losses([f"python {__name__}.{promise}"], surface.python_members) == []) == is_kept


def test_a_lost_flag_or_choice_is_named():
    promise = "command job apply has --dry-run, --wet-run, finished, baked"
    assert surface.losses([promise], surface.command_members) == ["command job apply has lost --wet-run, baked"]
