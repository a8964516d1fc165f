"""What stands in for a token in a browser: the code in a link, and the session that a code or a token buys."""

import secrets
from collections import OrderedDict, defaultdict
from typing import NamedTuple

from evenhand.wire.tokens import digest_of

SESSION_PREFIX = "ehs_"
LIFETIME_SECONDS = 12 * 3600
MOST_PER_TOKEN = 64


class _Pass(NamedTuple):
    token_digest: str
    ends_at: float


class Passes:
    """Random texts that each stand for a token, for 12 hours. Past a token's maximum, its oldest ends.

    They are kept in memory alone, and so end with the master. Whoever takes its port next is sent them by open tabs
    and old links, and must gain nothing by that.
    """

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        # Both by the digest of the text, oldest first.
        self._passes: OrderedDict[str, _Pass] = OrderedDict()
        self._of_token: defaultdict[str, list[str]] = defaultdict(list)

    def issue(self, token_digest: str, now: float) -> str:
        while self._passes and self._passes[oldest := next(iter(self._passes))].ends_at <= now:
            self._drop(oldest)
        if len(own := self._of_token[token_digest]) == MOST_PER_TOKEN:
            self._drop(own[0])
        text = self._prefix + secrets.token_urlsafe(18)
        self._passes[digest_of(text)] = _Pass(token_digest, now + LIFETIME_SECONDS)
        own.append(digest_of(text))
        return text

    def token_digest(self, text: str, now: float) -> str:
        """The digest of the token that the text stands for. Empty if it has ended, or never was."""
        found = self._passes.get(digest_of(text))
        return found.token_digest if found and now < found.ends_at else ""

    def end(self, text: str) -> None:
        if digest_of(text) in self._passes:
            self._drop(digest_of(text))

    def _drop(self, key: str) -> None:
        token_digest = self._passes.pop(key).token_digest
        self._of_token[token_digest].remove(key)
        if not self._of_token[token_digest]:
            del self._of_token[token_digest]
