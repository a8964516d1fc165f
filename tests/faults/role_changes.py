"""An operator who keeps changing roles through every fault, and remembers what was acknowledged."""

import asyncio
import contextlib
import itertools

from evenhand.client import Operator
from evenhand.model import ErrorCode, EvenhandError

_PAUSE_SECONDS = 0.02
_OUTAGES = (ErrorCode.UNAVAILABLE, ErrorCode.NOT_LEADER, ErrorCode.NOT_STORED)


class RoleChanges:
    """Each change is to a new role, so that a later one cannot cover up a loss."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._acknowledged = {}

    async def keep_changing(self):
        async with Operator(self._cluster.config) as operator:
            for number in itertools.count(2):
                try:
                    await operator.set_role(f"role{number}", weight=number)
                    self._acknowledged[f"role{number}"] = number
                except EvenhandError as error:
                    if error.code not in _OUTAGES:
                        raise
                await asyncio.sleep(_PAUSE_SECONDS)

    async def until_more_are_acknowledged(self):
        wanted = len(self._acknowledged) + 5
        await self._cluster.until(lambda: len(self._acknowledged) >= wanted)

    async def check_none_is_lost(self):
        acknowledged = dict(self._acknowledged)
        weights = {role.name: role.policy.weight for role in await self._cluster.ask(Operator.list_roles)}
        assert {name: weights.get(name) for name in acknowledged} == acknowledged


@contextlib.asynccontextmanager
async def changing_roles(cluster):
    changes = RoleChanges(cluster)
    async with asyncio.TaskGroup() as group:
        changing = group.create_task(changes.keep_changing())
        yield changes
        changing.cancel()
