"""Asks systemd whether it has left a cgroup to the processes in it."""

import os
import re
import subprocess
from pathlib import Path

_ANSWER_SECONDS = 5.0


def is_kept_by_systemd(group: Path) -> bool:
    """Whether it is the group of a unit without `Delegate=`. Without an answer, as in a container, it is not."""
    if group.suffix not in (".service", ".scope"):
        return False
    # The group's `user.delegate` attribute would be quicker, but not every systemd sets it.
    command = ["systemctl", "show", "--property=Delegate,ControlGroup"]
    environment = dict(os.environ)
    if user := re.search(r"/user@(\d+)\.service/", str(group)):
        command.append("--user")
        environment.setdefault("XDG_RUNTIME_DIR", f"/run/user/{user[1]}")
    try:
        answer = subprocess.run(
            [*command, "--", group.name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    lines = os.fsdecode(answer.stdout).splitlines()
    # A unit that systemd has never heard of is not delegated either, but has no group.
    return "Delegate=no" in lines and any(line.startswith("ControlGroup=/") for line in lines)
