"""The limits that keep a small TOML file from taking gigabytes, and that no honest file meets."""

import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.client.toml_file import parse_toml
from tests.model.refusals import refusal

FILE = Path("f.toml")
LONG_KEY = ".".join("a" * 17)
NOISE = "." * 40 + "[{" * 20 + "9" * 2000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{LONG_KEY} = 1", "line 2: a key may have a maximum of 16 dotted parts"),
        (f"[{LONG_KEY}]", "16 dotted parts"),
        (f"[[{LONG_KEY}]]", "16 dotted parts"),
        (f"x = [{{ y = 1, {LONG_KEY} = 1 }}]", "16 dotted parts"),
        (" . ".join(['"=,\\""', "'#'"] * 9) + " = 1", "16 dotted parts"),
        ("x = " + "[{y = " * 9 + "1" + "}]" * 9, "line 2: its values are nested too deeply: the maximum is 16"),
        ("x = " + "1_" * 501 + "1", "maximum of 1000 characters"),
        ("[[x]]\n" * 150_001, "maximum of 300000 keys, tables and lists"),
    ],
    ids=lambda text: text[:30],
)
def test_a_file_past_a_limit_is_refused(text, message):
    assert message in str(refusal(parse_toml, FILE, f"# it's the first line\n{text}"))


def test_a_file_at_the_limits_is_read():
    text = f"{'.'.join('a' * 16)} = {'[' * 16}{'1.5, ' * 40}{']' * 16}"
    assert parse_toml(FILE, text) == tomllib.loads(text)


def is_toml(text):
    try:
        return tomllib.loads(text) is not None
    except tomllib.TOMLDecodeError:
        return False


pieces = st.lists(st.sampled_from(['"', "'", '""', "''", "\\\\", '\\"', "\\\n", "\n", "#", NOISE]), max_size=5).map(
    "".join
)
values = pieces.map(json.dumps) | st.builds("{0}{1}{0}".format, st.sampled_from(['"', "'", '"""', "'''"]), pieces)
lines = st.builds("x = {} # {}".format, values, pieces.map(lambda text: text.replace("\n", ""))).filter(is_toml)


@given(lines)
def test_no_string_or_comment_counts_towards_a_limit_or_hides_what_follows(line):
    assert parse_toml(FILE, line) == tomllib.loads(line)
    number = line.count("\n") + 2
    assert f"line {number}: a key may have" in str(refusal(parse_toml, FILE, f"{line}\n{LONG_KEY} = 1"))
