"""A real master and agent, with a jobs framework that tests start themselves."""

import dataclasses

import pytest

from evenhand.frameworks.jobs.server import JobsServer
from evenhand.model import EvenhandError, Principal, Resources, TokenKind
from tests.waiting import eventually

SMALL = Resources.of(cpus=0.1, mem=32)
DELEGATE = Principal("jobs", TokenKind.DELEGATE)
NEVER = Resources.of(cpus=99)


class Site:
    def __init__(self, cluster, operator, folder):
        self.cluster, self.operator, self.folder = cluster, operator, folder

    async def config(self, *principal, **rights):
        token = await self.operator.create_token(Principal(*principal, **rights))
        return dataclasses.replace(self.cluster.config, token=token)

    def server(self):
        return JobsServer(self.delegate, self.folder)


async def refusal(call):
    with pytest.raises(EvenhandError) as raised:
        await call
    return raised.value


async def state_of(jobs, name, *wanted):
    async def reached():
        details = await jobs.get(name)
        return details.status.state in wanted and details

    return await eventually(reached)
