"""The agent's folder: its lock, its id, and where each task's files go."""

import fcntl
import json
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from evenhand.agent.core import is_launch_id
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.errors import invalid, quoted

IDENTITY_VERSION = 1


@dataclass(frozen=True, slots=True)
class TaskFolder:
    """The supervisor adds `sandbox`, `stdout`, `stderr` and `status`."""

    path: Path

    @property
    def sandbox(self) -> Path:
        return self.path / "sandbox"

    @property
    def supervisor_log(self) -> Path:
        return self.path / "supervisor.log"


class WorkDir:
    """Locked from its creation until `close`."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        try:
            (self.path / "tasks").mkdir(parents=True, exist_ok=True)
            self._lock = (self.path / "lock").open("ab")
        except OSError as error:
            raise self._unusable(error) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            self._lock.close()
            if not isinstance(error, BlockingIOError):
                raise self._unusable(error) from None
            message = f"another agent is using {str(self.path)!r}: stop it, or give this one another folder"
            raise EvenhandError(ErrorCode.CONFLICT, message, "work_dir") from None

    def close(self) -> None:
        self._lock.close()

    def task_folder(self, launch_id: str) -> TaskFolder:
        if not is_launch_id(launch_id):
            raise invalid("launch_id", f"{quoted(launch_id)} is not 1 to 255 letters, digits and dashes")
        return TaskFolder(self.path / "tasks" / launch_id)

    def identity(self, hostname: str) -> tuple[str, str]:
        """The id and key kept here, which the first call makes up."""
        path = self.path / "agent.json"
        try:
            if not path.exists():
                identity = {"version": IDENTITY_VERSION, "id": f"{hostname[:200]}-{secrets.token_hex(3)}"}
                identity["key"] = secrets.token_urlsafe(32)
                _write_atomically(path, json.dumps(identity) + "\n")
            return _read_id(path)
        except OSError as error:
            raise self._unusable(error) from None

    def _unusable(self, error: OSError) -> EvenhandError:
        return invalid("work_dir", f"cannot use {str(self.path)!r}: {error.strerror}")


def _read_id(path: Path) -> tuple[str, str]:
    try:
        identity = json.loads(path.read_bytes())
    except ValueError:
        identity = None
    match identity:
        case {"version": int(version)} if version > IDENTITY_VERSION:
            raise invalid("work_dir", f"{str(path)!r} was written by a newer Evenhand (format {version}): upgrade")
        case {"version": int(), "id": str(agent_id), "key": str(key)}:
            return agent_id, key
    raise invalid("work_dir", f"{str(path)!r} is damaged: delete it, and the agent takes a new id")


def _write_atomically(path: Path, text: str) -> None:
    draft = path.with_suffix(".new")
    draft.touch(0o600)
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
