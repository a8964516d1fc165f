"""What each kind of token may do. docs/operators/security.md has the table."""

from collections.abc import Sequence

from evenhand.master.core.tokens import Tokens
from evenhand.model.access import Principal, TokenKind
from evenhand.model.demand import Demand
from evenhand.model.errors import ErrorCause, ErrorCode, EvenhandError, quoted

ADMINS = (TokenKind.ADMIN,)
ATTACHERS = (TokenKind.ADMIN, TokenKind.AGENT)
VOUCHERS = (TokenKind.ADMIN, TokenKind.DELEGATE)
# A publisher learns who calls it, which takes Authenticate.
PUBLISHERS = VOUCHERS
OWNERS = (TokenKind.ADMIN, TokenKind.USER)
SCHEDULERS = (*OWNERS, TokenKind.DELEGATE)
READERS = (*SCHEDULERS, TokenKind.READ_ONLY)
# They see every task, and not only their own.
OVERSEERS = (TokenKind.ADMIN, TokenKind.READ_ONLY)
EVERYONE = tuple(TokenKind)


def forbidden(message: str, field: str = "", cause: ErrorCause = ErrorCause.NONE) -> EvenhandError:
    return EvenhandError(ErrorCode.FORBIDDEN, message, field, cause)


def require(caller: Principal, kinds: Sequence[TokenKind], doing: str) -> None:
    if caller.kind not in kinds:
        needed = " or ".join(kind.value for kind in kinds)
        has = f"that of {quoted(caller.name)} is of the kind {caller.kind.value}"
        raise forbidden(f"{doing} needs a token of the kind {needed}, and {has}")


def check_roles(caller: Principal, roles: Sequence[str]) -> None:
    for role in roles:
        if not caller.may_use(role):
            allowed = ", ".join(caller.roles[:5]) + (", ..." if len(caller.roles) > 5 else "")
            message = f"{quoted(caller.name)} may not use the role {quoted(role)}, only {allowed} and below"
            raise forbidden(message, cause=ErrorCause.ROLE_NOT_ALLOWED)


def owner_of_launch(tokens: Tokens, caller: Principal, named: str, role: str) -> Principal:
    """Whose task it is to be. The owner's rights are those of this moment."""
    if caller.kind is not TokenKind.DELEGATE and named in ("", caller.name):
        return caller
    if caller.kind not in VOUCHERS:
        raise forbidden(f"{quoted(caller.name)} may launch only its own tasks", "owner")
    if not named:
        raise forbidden("a delegate has no rights of its own, so it must name the task's owner", "owner")
    owner = tokens.principal(named)
    if owner is None or owner.kind not in OWNERS:
        raise forbidden(f"{quoted(named)} has no user or admin token", "owner")
    if caller.roles and not owner.user:
        cause = f"{quoted(caller.name)} is confined to roles, and tasks of {quoted(named)} run as the agent's own user"
        raise forbidden(f"{cause}, who may be root: use a user token, or an admin token made with --user", "owner")
    check_roles(owner, [role])
    return owner


def check_owners(caller: Principal, entries: Sequence[Demand]) -> None:
    """A named owner's own rights are checked at each launch, so one that has lost its token stops no other's demand."""
    for index, entry in enumerate(() if caller.kind in VOUCHERS else entries):
        if entry.owner not in ("", caller.name):
            raise forbidden(f"{quoted(caller.name)} may ask only for its own tasks", f"entries[{index}].owner")


def check_speaks_for(caller: Principal, agent_id: str, key_digest: str, claimed_with: str | None) -> None:
    """Refuses a caller that may not be that agent. `claimed_with` is the digest of the id's key, if it has one."""
    if caller.agent_id:
        if caller.agent_id != agent_id:
            raise forbidden(f"the token {quoted(caller.name)} is for the agent {quoted(caller.agent_id)} alone")
    elif not key_digest and caller.kind is not TokenKind.ADMIN:
        raise forbidden("must be given, since the token is not tied to one agent", "key")
    elif claimed_with not in (None, key_digest):
        hint = "choose another id, or if that machine's folder is lost, run `evenhand agent remove` first"
        raise forbidden(f"another agent is registered as {quoted(agent_id)}: {hint}", cause=ErrorCause.AGENT_ID_TAKEN)
