"""The delegate token of a jobs framework, kept in that framework's folder."""

import dataclasses
from pathlib import Path

from evenhand.client import ClientConfig, Operator
from evenhand.local.json_file import write_private_file
from evenhand.master.folder import MasterFolder
from evenhand.model import ErrorCode, EvenhandError, Principal, TokenKind
from evenhand.model.errors import invalid, quoted

# The name of the token, and of the folder under a local cluster's.
JOBS = "jobs"


async def delegate_config(given: ClientConfig, folder: Path, *, renew: bool = False) -> ClientConfig:
    """The given token if it is a delegate's, else the one kept in `folder`, else a new one if it is an admin's.

    Only with `renew` does a new token replace one that is kept elsewhere, and may be in use.
    """
    caller = await _holder(given)
    if caller and caller.kind is TokenKind.DELEGATE:
        return given
    kept = dataclasses.replace(given, token=MasterFolder(folder).token(JOBS))
    if (holder := await _holder(kept)) and holder.kind is TokenKind.DELEGATE:
        return kept
    if caller is None or caller.kind is not TokenKind.ADMIN:
        raise _no_token(given, caller, folder)
    return dataclasses.replace(given, token=await _new_token(given, folder, renew))


async def _holder(config: ClientConfig) -> Principal | None:
    if not config.token:
        return None
    try:
        async with Operator(config) as operator:
            return await operator.authenticate()
    except EvenhandError as error:
        if error.code is not ErrorCode.UNAUTHENTICATED or error.field == "ca_fingerprint":
            raise
        return None


def _no_token(given: ClientConfig, caller: Principal | None, folder: Path) -> EvenhandError:
    if caller:
        cause = f"the token {quoted(caller.name)} is of the kind {caller.kind.value}"
    else:
        cause = "the token is unknown to this cluster, or was revoked" if given.token else "no token was given"
    hint = f"give it an admin's, or one from `evenhand token create {JOBS} --kind delegate`"
    return EvenhandError(ErrorCode.UNAUTHENTICATED, f"{cause}, and {folder} holds no valid one: {hint}")


async def _new_token(admin: ClientConfig, folder: Path, renew: bool) -> str:
    file = folder / f"{JOBS}.token"
    async with Operator(admin) as operator:
        taken = next((each.principal for each in await operator.list_tokens() if each.principal.name == JOBS), None)
        if taken and taken.kind is not TokenKind.DELEGATE:
            message = f"the jobs framework needs the token name {JOBS!r}, which a token of the kind {taken.kind.value}"
            raise EvenhandError(ErrorCode.CONFLICT, f"{message} has: free it with `evenhand token revoke {JOBS}`")
        if taken and not renew:
            cause = f"this cluster has a jobs framework already, whose token is not in {folder}"
            hint = f"give its folder as --dir, or copy its {file.name} here; if that is lost, run"
            raise EvenhandError(ErrorCode.CONFLICT, f"{cause}: {hint} `evenhand token revoke {JOBS}` first")
        _check_writable(folder)
        # The new one is confined to the roles that the old one was.
        token = await operator.create_token(taken or Principal(JOBS, TokenKind.DELEGATE), replace=renew)
    write_private_file(file, f"{token}\n")
    return token


def _check_writable(folder: Path) -> None:
    """Tries the folder first, since a token that cannot be kept would stand in the way of the next start."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise invalid("dir", f"cannot use {folder} ({cause}): choose another folder") from None
    write_private_file(trial := folder / f".{JOBS}.token.trial", "\n")
    trial.unlink(missing_ok=True)
