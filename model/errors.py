"""The one error type that every part raises, and that crosses the wire."""

import enum


class ErrorCode(enum.Enum):
    INVALID = "invalid"
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"
    NOT_SUBSCRIBED = "not_subscribed"
    OFFER_GONE = "offer_gone"
    DOES_NOT_FIT = "does_not_fit"
    REPLACED = "replaced"
    REMOVED = "removed"
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    INTERNAL = "internal"
    UNAUTHENTICATED = "unauthenticated"
    FORBIDDEN = "forbidden"
    NOT_STORED = "not_stored"
    NOT_LEADER = "not_leader"
    DATA_LOSS = "data_loss"


class ErrorCause(enum.Enum):
    """What tells refusals of one code apart, where their remedies differ. types.proto describes each."""

    NONE = "none"
    NEEDS_FORCE = "needs_force"
    ROLE_NOT_ALLOWED = "role_not_allowed"
    AGENT_ID_TAKEN = "agent_id_taken"
    TOKEN_EXISTS = "token_exists"
    TOKEN_INVALID = "token_invalid"
    SERVICE_AWAY = "service_away"
    NO_MASTER = "no_master"
    NO_TLS = "no_tls"


# The refusals that are worth waiting out.
OUTAGES = (ErrorCode.UNAVAILABLE, ErrorCode.NOT_LEADER, ErrorCode.OVERLOADED)


class EvenhandError(Exception):
    """A refusal or failure. `field` is the path of the input at fault, such as `tasks[0].resources.mem`."""

    def __init__(self, code: ErrorCode, message: str, field: str = "", cause: ErrorCause = ErrorCause.NONE) -> None:
        super().__init__(code, message, field, cause)
        self.code = code
        self.message = message
        self.field = field
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message

    def within(self, parent: str) -> "EvenhandError":
        """The same error, with its field placed under `parent`."""
        return self.restated(self.message, f"{parent}.{self.field}" if self.field else parent)

    def restated(self, message: str, field: str = "") -> "EvenhandError":
        """An error of the same code and cause, in other words."""
        return EvenhandError(self.code, message, field, self.cause)


def invalid(field: str, message: str) -> EvenhandError:
    return EvenhandError(ErrorCode.INVALID, message, field)


def needs_force(message: str) -> EvenhandError:
    return EvenhandError(ErrorCode.CONFLICT, message, cause=ErrorCause.NEEDS_FORCE)


def no_master(address: str) -> EvenhandError:
    return EvenhandError(ErrorCode.UNAVAILABLE, f"no master answers at {address}", cause=ErrorCause.NO_MASTER)


def internal_error() -> EvenhandError:
    return EvenhandError(ErrorCode.INTERNAL, "the master failed on this call; its log has the details")


def quoted(value: object) -> str:
    """Users' text for a message: escaped, and cut so that an error never echoes megabytes."""
    if isinstance(value, int) and value.bit_length() > 200:
        return "a number of over 60 digits"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}...{text[-1]}"
