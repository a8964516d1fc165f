"""Decides whether a task may run as the user that it names."""

import os
import pwd
import stat
from dataclasses import dataclass
from pathlib import Path

from evenhand.agent.supervisor.options import Credentials
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import quoted


@dataclass(frozen=True, slots=True)
class Account:
    """A Unix user, as the machine's user database has it."""

    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str
    shell: str

    @property
    def is_the_agents(self) -> bool:
        return self.uid == os.geteuid()


@dataclass(frozen=True, slots=True)
class Users:
    """The rules for the users that tasks run as.

    `tasks` is the folder of the tasks' folders. With `share_account`, a named user may be the agent's own.
    """

    tasks: Path
    share_account: bool

    def admit(self, name: str) -> tuple[Account | None, Credentials | None]:
        """The user's account and credentials. Raises if the user is refused.

        No name means no account, and the agent's own user needs no credentials.
        """
        if not name:
            return None, None
        account = _find_account(name)
        if not account.is_the_agents:
            _admit(account, self.tasks)
            return account, (account.uid, account.gid, account.groups)
        if not self.share_account:
            cause = "that is the agent's own user, so the task could read the cluster's tokens"
            raise _refusal(name, f"{cause}; run the agent as root, or with --share-account if that does no harm")
        return account, None


def _find_account(name: str) -> Account:
    """Looks the user up, which may wait for a directory server."""
    try:
        entry = pwd.getpwnam(name)
    except (KeyError, ValueError):
        raise _refusal(name, "the agent's machine has no such user") from None
    if entry.pw_uid == 0:
        raise _refusal(name, "that user is root, and only an admin's tasks may run as root")
    if os.geteuid() not in (0, entry.pw_uid):
        raise _refusal(name, "the agent is not root, so it cannot run tasks as another user")
    groups = os.getgrouplist(entry.pw_name, entry.pw_gid)
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir, entry.pw_shell or "/bin/sh")


def _admit(account: Account, tasks: Path) -> None:
    """Lets other users pass through `tasks` and the work dir, unless this one could swap them for its own."""
    own = (tasks, tasks.parent)
    for folder in (tasks, *tasks.parents):
        if _may_change(account, folder.stat(), heed_sticky=folder not in own):
            cause = f"that user can change {str(folder)!r}, and so could tamper with the agent's files"
            raise _refusal(account.name, f"{cause}: give the agent a work dir that only root can change")
    for folder in own:
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) | stat.S_IXGRP | stat.S_IXOTH)


def _may_change(account: Account, folder: os.stat_result, heed_sticky: bool) -> bool:
    if folder.st_uid == account.uid:
        return True
    writable = folder.st_mode & (stat.S_IWGRP if folder.st_gid in account.groups else stat.S_IWOTH)
    return bool(writable) and not (heed_sticky and folder.st_mode & stat.S_ISVTX)


def _refusal(name: str, cause: str) -> EvenhandError:
    return EvenhandError(ErrorCode.FORBIDDEN, f"cannot run as {quoted(name)}: {cause}")
