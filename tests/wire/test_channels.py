import pytest

from evenhand.wire.channels import checked_address, join_address
from tests.model.refusals import refusal


@pytest.mark.parametrize(
    ("text", "address"),
    [("farm", "farm:5050"), (" farm.lab:80 ", "farm.lab:80"), ("[::1]", "[::1]:5050"), ("[::1]:65535", "[::1]:65535")],
)
def test_addresses(text, address):
    assert checked_address(text) == address


@pytest.mark.parametrize("text", ["", ":5050", "farm:", "farm:0", "farm:65536", "::1", "http://farm:5050", "a b:1"])
def test_a_malformed_address_is_refused(text):
    assert refusal(checked_address, text).field == "master"


def test_an_ipv6_host_gets_brackets_once():
    assert join_address("::1", 1) == join_address("[::1]", 1) == "[::1]:1"
