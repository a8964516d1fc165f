"""The environment variables of a task."""

import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path

from evenhand.agent.core import StartProcess
from evenhand.agent.isolation.users import Account
from evenhand.agent.supervisor.child import SANDBOX_VARIABLE
from evenhand.model import AgentSpec, Ranges

# Linux limits one variable to 128 KiB, and all of them together.
MAX_LISTED_PORTS = 20_000
MAX_NUMBERED_PORTS = 1000

_INHERITED = ("PATH", "HOME", "LANG", "LANGUAGE", "TZ", "USER", "LOGNAME", "SHELL", "TMPDIR")


def task_environment(start: StartProcess, agent: AgentSpec, sandbox: Path, account: Account | None) -> dict[str, str]:
    """All of a task's variables but PWD, which is known only once its process has entered its folder."""
    launch = start.launch
    resources = launch.resources.flattened()
    return {
        "PATH": os.defpath,
        **_inherited(account),
        **_port_variables(resources.ports),
        **launch.task.env,
        # The master refuses a task that sets any of the rest.
        "EVENHAND_TASK_ID": launch.task.id,
        "EVENHAND_LAUNCH_ID": launch.launch_id,
        "EVENHAND_FRAMEWORK_ID": launch.framework_id,
        "EVENHAND_AGENT_ID": agent.id,
        "EVENHAND_HOSTNAME": agent.hostname,
        "EVENHAND_ROLE": launch.role,
        "EVENHAND_RESOURCES": str(resources),
        SANDBOX_VARIABLE: str(sandbox),
        # A task from the Mesos gateway asks for this by leaving it empty.
        **({"MESOS_SANDBOX": str(sandbox)} if launch.task.env.get("MESOS_SANDBOX") == "" else {}),
        "CUDA_VISIBLE_DEVICES": ",".join(gpu.id for gpu in agent.gpus if gpu.id in launch.gpus),
        # CUDA numbers the fastest device first unless told to count as nvidia-smi does.
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }


def _inherited(account: Account | None) -> Mapping[str, str]:
    variables = {name: value for name, value in os.environ.items() if name in _INHERITED or name.startswith("LC_")}
    if account is None:
        return variables
    if not account.is_the_agents:
        variables.pop("TMPDIR", None)
    return variables | {"HOME": account.home, "USER": account.name, "LOGNAME": account.name, "SHELL": account.shell}


def _port_variables(ports: Ranges) -> Mapping[str, str]:
    if not ports:
        return {}
    listed = [str(port) for port in islice(ports, MAX_LISTED_PORTS)]
    numbered = {f"PORT{index}": port for index, port in enumerate(listed[:MAX_NUMBERED_PORTS])}
    return {"PORT": listed[0], "PORTS": ",".join(listed), **numbered}
