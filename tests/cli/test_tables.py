import sys

import pytest

from evenhand.cli.output.tables import print_table
from evenhand.model.phrases import duration, percent, short_amount

HEADERS = ("ID", "TASKS", "COMMAND")
LONG_ID = "0123456789abcdef-0123456789"


def printed(capsys, rows):
    print_table(HEADERS, rows, right=("TASKS",), whole=("ID",))
    return capsys.readouterr().out.splitlines()


def test_columns_line_up_around_wide_characters(capsys):
    assert printed(capsys, [["日本", "1", "a"], ["x", "10", "b"]]) == [
        "ID    TASKS  COMMAND",
        "日本      1  a",
        "x        10  b",
    ]


def test_a_pipe_gets_each_row_whole_on_one_line(capsys):
    _, row = printed(capsys, [["i" * 200, "1", "a\nb"]])
    assert row.split() == ["i" * 200, "1", "a\\nb"]


def test_a_terminal_folds_cells_but_keeps_ids_and_obeys_no_markup(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    lines = printed(capsys, [[LONG_ID, "1", "[bold]:smile:\x1b[2J" + "x" * 100]])
    assert max(map(len, lines)) <= 80
    assert "".join("".join(lines[1:]).split()) == LONG_ID + "1[bold]:smile:\\x1b[2J" + "x" * 100


def test_a_terminal_clips_the_last_column_if_it_may(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "30")
    print_table(HEADERS, [["id", "1", "x" * 100]], clip_last=True)
    assert capsys.readouterr().out.splitlines()[1] == "id 1     " + "x" * 18 + "..."


@pytest.mark.parametrize(
    ("name", "thousandths", "text"),
    [
        ("cpus", 1, "0.001"),
        ("mem", 0, "0"),
        ("mem", 1, "0.001Mi"),
        ("mem", 476_837, "476.8Mi"),
        ("disk", 1_536_000, "1.5Gi"),
    ],
)
def test_short_amounts(name, thousandths, text):
    assert short_amount(name, thousandths) == text


def test_small_figures_are_not_shown_as_nothing_or_negative():
    assert (percent(0), percent(0.001), duration(-1), duration(90), duration(7200)) == ("0%", "<1%", "0s", "90s", "2h")


def test_an_optional_column_appears_only_when_a_row_has_a_value(capsys):
    print_table(("A", "B", "C"), [("-", "-", "-"), ("-", "-", "x")], optional=("B", "C"))
    assert capsys.readouterr().out == "A  C\n-  -\n-  x\n"
