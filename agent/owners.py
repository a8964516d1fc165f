"""Who may read a task's output after the master, and the agent's core too, have forgotten the task."""

import json
import os

from evenhand.agent.work_dir import TaskFolder
from evenhand.model.agent_messages import Launch
from evenhand.store.files import replace_file

_VERSION = 1
_MOST_BYTES = 2**14


def owners_of(launch: Launch) -> list[str]:
    return [launch.owner, launch.framework_owner]


def write_owners(folder: TaskFolder, launch: Launch) -> None:
    text = json.dumps({"version": _VERSION, "owners": owners_of(launch)})
    replace_file(folder.owners, f"{text}\n".encode(), durable=False)


def read_owners(folder: TaskFolder) -> list[str]:
    """Nobody, if the file is missing, damaged or newer."""
    try:
        with open(os.open(folder.owners, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            content = json.loads(file.read(_MOST_BYTES) or b"")
    except (OSError, ValueError, RecursionError):
        return []
    match content:
        case {"version": version, "owners": list(owners)} if version == _VERSION:
            return owners
    return []
