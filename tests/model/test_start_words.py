import pytest

from evenhand.model import ExpectedStart, StartBasis
from evenhand.model.start_words import start_in_words

HOUR = 3600.0
LIMITS = "going by the time limits of the tasks ahead of it."


@pytest.mark.parametrize(
    ("basis", "ahead", "now", "words"),
    [
        (StartBasis.TIME_LIMITS, 0, 7 * HOUR, f"Expected to start in about 3h, {LIMITS}"),
        (StartBasis.TIME_LIMITS, 0, 10 * HOUR + 5, f"Expected to start at any moment, {LIMITS}"),
        (StartBasis.TIME_LIMITS, 0, 12 * HOUR, f"Was expected to start 2h ago, {LIMITS}"),
        (StartBasis.TIME_LIMITS, 1, 0, f"Expected to start in about 10h, {LIMITS} That is after 1 waiting task."),
        (StartBasis.OTHER, 0, 0, "Expected to start in about 10h."),
        (
            StartBasis.GUESSES,
            0,
            9.5 * HOUR,
            "Expected to start in about 30m, going by guesses at how long the tasks ahead of it will run.",
        ),
        (
            StartBasis.NOT_BEFORE,
            36,
            0,
            "Expected to start no sooner than in 10h, and only after 36 waiting tasks ahead of it.",
        ),
        (StartBasis.NOT_BEFORE, 0, 11 * HOUR, "Expected to start only after the work ahead of it."),
    ],
)
def test_an_estimate_is_worded_for_the_time_when_it_is_read(basis, ahead, now, words):
    assert start_in_words(ExpectedStart(10 * HOUR, basis, ahead, "stale"), now) == words
