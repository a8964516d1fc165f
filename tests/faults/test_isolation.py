"""A master whose network is cut, with real gRPC, etcd and tasks."""

import dataclasses

from evenhand.client import Framework, Operator
from evenhand.model import Demand, Offer, Resources, TaskSpec, TaskState
from tests.client.rig import Proxy, events_until, running_agent, two_masters
from tests.waiting import eventually


async def test_a_leader_that_nobody_reaches_gives_way_and_no_task_is_lost(tmp_path):
    async with two_masters(tmp_path) as pair:
        network = Proxy(int(pair.leader.address.rpartition(":")[2]))
        await network.start()
        addresses = f"{network.address},{pair.standby.address}"
        config, agent_config = (
            dataclasses.replace(each, master=addresses) for each in (pair.config, pair.agent_config)
        )
        async with (
            running_agent(agent_config, tmp_path / "agent"),
            Framework("f", master=config, failover_seconds=2) as framework,
        ):
            await framework.request([Demand("work", Resources.of(cpus=1), 1)])
            *_, offer = await events_until(framework, lambda event: isinstance(event, Offer))
            await framework.accept(offer, [TaskSpec("t", "sleep 600")])
            await events_until(framework, lambda event: getattr(event, "state", None) is TaskState.RUNNING)

            network.close()
            await eventually(lambda: pair.standby.is_leader and framework.connected)
            async with Operator(config) as operator:
                [task] = await eventually(operator.list_tasks)
            assert task.update.state is TaskState.RUNNING and not pair.leader.is_leader
