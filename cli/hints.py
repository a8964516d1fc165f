"""The advice that the command line adds to an error, which is in terms of its own commands and flags."""

from evenhand.model import ErrorCause, ErrorCode, EvenhandError

_HINTS: dict[ErrorCause | ErrorCode, str] = {
    ErrorCause.NEEDS_FORCE: "Add --force to do it anyway.",
    ErrorCause.ROLE_NOT_ALLOWED: "Name one of your roles with --role.",
    ErrorCause.TOKEN_EXISTS: "Add --replace, which revokes that one.",
    ErrorCause.NO_MASTER: "Start one with `evenhand up`, or name a running one with --master or EVENHAND_CONFIG.",
    ErrorCause.NO_TLS: (
        "Upgrade an older master. For one with --insecure, put insecure = true in the config, and no fingerprint."
    ),
    ErrorCause.SERVICE_AWAY: "An admin starts it with `evenhand serve jobs`, or with `evenhand up` without --no-jobs.",
    ErrorCode.NOT_LEADER: "List every master, with commas between them, in --master or in the config file.",
    ErrorCode.FORBIDDEN: (
        "See your rights with `evenhand token whoami`; an admin gives others with `evenhand token create`."
    ),
}


def hint_for(error: EvenhandError) -> str | None:
    return _HINTS.get(error.code if error.cause is ErrorCause.NONE else error.cause)
