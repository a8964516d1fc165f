"""The flags of an agent whose folder has joined a cluster but holds none, as the master remembers them."""

import asyncio
import contextlib
import socket
from collections import defaultdict
from pathlib import Path

from evenhand.agent.detect import with_detected
from evenhand.agent.gpus.inventory import Inventory
from evenhand.agent.storage.work_dir import WorkDir
from evenhand.cli.output.text import warn
from evenhand.cli.serve.joining import JoinConfig
from evenhand.client import ClientConfig
from evenhand.client.access import recall_agent
from evenhand.model import AgentSpec, ErrorCode, EvenhandError, Resources
from evenhand.model.agents import common_attributes
from evenhand.model.errors import OUTAGES
from evenhand.model.resource_text import read_items
from evenhand.wire.backoff import delays
from evenhand.wire.dialing import dial


async def registered_flags(join_config: JoinConfig, folder: Path) -> dict[str, str]:
    """The flags that make the agent what it was. It waits for the master: a guess would give reservations away."""
    hostname = socket.gethostname()
    with contextlib.closing(WorkDir(folder)) as work_dir:
        identity = work_dir.prepare(hostname)
        gpus = Resources.of(gpus=len(Inventory(work_dir.path).look({}).devices))
    try:
        spec = await _recall_when_master_answers(join_config.config, join_config.agent_id or identity.id, identity.key)
    except EvenhandError as error:
        if error.code not in (ErrorCode.NOT_FOUND, ErrorCode.INTERNAL):
            raise
        cause = f"{folder} holds no settings, and the master cannot tell what this agent offered before ({error})"
        warn(f"{cause}, so it offers all that it detects: give --resources and --attributes if it had them")
        return {}
    # What its GPUs say of themselves must follow them.
    attributes = spec.attributes.items() - common_attributes(spec.gpus).items()
    return {
        "--resources": stated_resources(spec.resources, with_detected("", folder) + gpus),
        "--attributes": ";".join(f"{name}:{value}" for name, value in sorted(attributes)),
        "--hostname": "" if spec.hostname == hostname else spec.hostname,
    }


def stated_resources(offered: Resources, detected: Resources) -> str:
    """The text from which an agent that detects `detected` arrives at `offered`."""
    wanted, found = _parts_by_name(offered), _parts_by_name(detected)
    parts = [part for name, own in wanted.items() if own != found.get(name) for part in own]
    parts += ["ports:[]" if name == "ports" else f"{name}:0" for name in found if name not in wanted]
    return ";".join(parts)


def _parts_by_name(resources: Resources) -> dict[str, list[str]]:
    parts = defaultdict(list)
    for part in str(resources).split(";"):
        for item in read_items(part):
            parts[item.name].append(part)
    return dict(parts)


async def _recall_when_master_answers(config: ClientConfig, agent_id: str, key: str) -> AgentSpec:
    pauses, last_error = delays(), ""
    while True:
        try:
            # To a client, an impostor at first contact would be a refusal.
            await (await dial(config)).close()
            return await recall_agent(config, agent_id, key)
        except EvenhandError as error:
            if error.code not in OUTAGES:
                raise
            if last_error != str(error):
                last_error = str(error)
                warn(f"{error}; waiting to ask the master what this agent offered before")
        await asyncio.sleep(next(pauses))
