"""Tells a deposed leader from its successor."""

from typing import NamedTuple


class Term(NamedTuple):
    """One master's time as a cluster's leader. Every start and takeover has a higher `number` than the last."""

    cluster: str = ""
    number: int = 0

    def precedes(self, other: "Term") -> bool:
        return self.cluster == other.cluster and self.number < other.number


NO_TERM = Term()
