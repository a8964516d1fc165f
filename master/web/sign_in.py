"""What stands in for a token in a browser: the code in a link, and the session that a code or a token buys."""

import base64
import hmac
import secrets
import struct
from collections import defaultdict
from dataclasses import dataclass

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from evenhand.master.core.tokens import digest_of
from evenhand.model.errors import ErrorCode, EvenhandError

SESSION_PREFIX = "ehs_"
LIFETIME_SECONDS = 12 * 3600
MOST_SIGN_OUTS = 64

_MOST_CODES = 64
_NONCE_BYTES = 12
_TIME = struct.Struct("!d")


class LinkCodes:
    """A code works any number of times, until it is 12 hours old or this process ends."""

    def __init__(self) -> None:
        self._issued: dict[str, tuple[str, float]] = {}

    def issue(self, token: str, now: float) -> str:
        code = secrets.token_urlsafe(18)
        self._issued[digest_of(code)] = token, now + LIFETIME_SECONDS
        if len(self._issued) > _MOST_CODES:
            del self._issued[next(iter(self._issued))]
        return code

    def token_for(self, code: str, now: float) -> str:
        token, ends_at = self._issued.get(digest_of(code), ("", now))
        if ends_at <= now:
            message = "this link has expired, or the master has restarted since it was made: sign in with a token"
            raise EvenhandError(ErrorCode.UNAUTHENTICATED, message)
        return token


@dataclass(frozen=True, slots=True, repr=False)
class Session:
    token: str
    began_at: float
    nonce: bytes

    @property
    def ends_at(self) -> float:
        return self.began_at + LIFETIME_SECONDS


class Sessions:
    """A session is its token and its start, encrypted under the cluster's secret.

    So it costs no memory and outlasts a restart, and yet someone who has read the store cannot make one.
    """

    def __init__(self) -> None:
        # By the token's digest: the sessions that were signed out, and a time up to which all count as such.
        self._signed_out: defaultdict[str, set[bytes]] = defaultdict(set)
        self._void_until: dict[str, float] = {}

    def begin(self, secret: bytes, token: str, now: float) -> str:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        sealed = _cipher(secret).encrypt(nonce, _TIME.pack(now) + token.encode(), None)
        return SESSION_PREFIX + base64.urlsafe_b64encode(nonce + sealed).decode()

    def open(self, secret: bytes, text: str, now: float) -> Session:
        try:
            data = base64.urlsafe_b64decode(text.removeprefix(SESSION_PREFIX))
            plain = _cipher(secret).decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], None)
        except (ValueError, InvalidTag):
            raise session_ended() from None
        session = Session(plain[_TIME.size :].decode(), _TIME.unpack_from(plain)[0], data[:_NONCE_BYTES])
        if not self.is_live(session, now):
            raise session_ended()
        return session

    def is_live(self, session: Session, now: float) -> bool:
        digest = digest_of(session.token)
        is_void = session.began_at <= self._void_until.get(digest, 0)
        return now < session.ends_at and not is_void and session.nonce not in self._signed_out.get(digest, ())

    def end(self, session: Session, now: float) -> None:
        """Rather than remember too many, it ends all sessions of the token."""
        digest = digest_of(session.token)
        self._signed_out[digest].add(session.nonce)
        if len(self._signed_out[digest]) > MOST_SIGN_OUTS:
            del self._signed_out[digest]
            self._void_until[digest] = now


def session_ended() -> EvenhandError:
    return EvenhandError(ErrorCode.UNAUTHENTICATED, "the session has ended: sign in again")


def _cipher(secret: bytes) -> AESGCM:
    return AESGCM(hmac.digest(secret, b"dashboard session", "sha256"))
