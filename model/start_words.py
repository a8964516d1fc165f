"""An expected start as people read it."""

from evenhand.model.phrases import many, span
from evenhand.model.reasons import ExpectedStart, StartBasis

# An estimate that passed less long ago than this is about to be met, or to be made again.
_LATE_SECONDS = 60.0
_BASES = {
    StartBasis.TIME_LIMITS: ", going by the time limits of the tasks ahead of it",
    StartBasis.GUESSES: ", going by guesses at how long the tasks ahead of it will run",
}


def start_in_words(expected: ExpectedStart, now: float) -> str:
    """A sentence that is true at `now`, however old the estimate is."""
    left = expected.at - now
    ahead = many(expected.tasks_ahead, "waiting task") if expected.tasks_ahead else ""
    if expected.basis is StartBasis.NOT_BEFORE:
        earliest = f"no sooner than in {span(left)}, and " if left >= 1 else ""
        return f"Expected to start {earliest}only after {ahead or 'the work'} ahead of it."
    basis = _BASES.get(expected.basis, "") + (f". That is after {ahead}" if ahead else "")
    if left < -_LATE_SECONDS:
        return f"Was expected to start {span(-left)} ago{basis}."
    return f"Expected to start {f'in about {span(left)}' if left >= 1 else 'at any moment'}{basis}."
