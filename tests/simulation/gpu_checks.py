"""No GPU is overbooked, on its agent or in a master's books, and none is offered while it is out of service."""

from collections import Counter, defaultdict

from evenhand.model.gpus import WHOLE_GPU


class GpuChecks:
    def __init__(self, world, store, agents):
        self._world, self._store, self._agents = world, store, agents
        self._leader_at_start = {}
        self._gpus_of_group = {}

    def task_started(self, agent, launch):
        amount, seen = launch.resources.flattened().scalars.get("gpus", 0), self._world.seen
        parts = [amount] if 0 < amount < WHOLE_GPU else [WHOLE_GPU] * (amount // WHOLE_GPU)
        assert list(launch.gpus.values()) == parts, f"{launch.task.id} has {amount} gpus on {launch.gpus}"
        if not amount:
            return
        running = _running_on(agent)
        assert max(running.values()) <= WHOLE_GPU, f"a GPU of {agent.spec.id} is overbooked: {running}"
        seen["shared GPU"] += running[next(iter(launch.gpus))] > parts[0]
        seen["gang on GPUs"] += launch.gang is not None
        if before := self._gpus_of_group.get(launch.group_id):
            seen["replacement on the same GPUs" if before == launch.gpus else "replacement on other parts"] += 1
        self._gpus_of_group[launch.group_id] = launch.gpus
        self._leader_at_start[launch.launch_id] = self._store.leader

    def master_stepped(self, master):
        cluster, offered = master.core.cluster, defaultdict(Counter)
        for framework in cluster.frameworks.values():
            for offer in framework.offers.values():
                for grant in offer.grant.gang or [offer.grant]:
                    offered[grant.agent_id].update(grant.gpus)
        for agent_id, agent in cluster.agents.items():
            if agent.spec.gpus and not agent.unreachable:
                assert not offered[agent_id].keys() & agent.gpu_outages.keys(), (
                    "a GPU that is out of service is on offer"
                )
                booked = self._check_books(master, agent, offered[agent_id])
                # Until the agent knows the term, an earlier master may still launch there.
                if master is self._store.leader and agent.link and agent.knows_term:
                    self._check_against_processes(master, agent, booked)

    def _check_books(self, master, agent, offered):
        booked = Counter()
        for group in master.core.allocations.groups_on(agent):
            needed, has = Counter(), Counter(group.allocation.gpus)
            for launch in group.launches:
                needed |= Counter(launch.gpus)
            assert has == needed or (group.evicting and has > needed), f"GPUs are not conserved: {has}, not {needed}"
            booked += has
        assert max((booked + offered).values(), default=0) <= WHOLE_GPU, f"a GPU of {agent.spec.id} is overbooked"
        usage = master.core.cluster.allocator.agent_usage(agent.spec.id)
        totals = usage.used.get("gpus", 0), usage.offered.get("gpus", 0)
        assert totals == (booked.total(), offered.total()), "GPUs are not conserved"
        return booked

    def _check_against_processes(self, master, agent, booked):
        node, seen = self._agents[agent.spec.id], self._world.seen
        running = _running_on(node)
        assert running <= booked, f"{agent.spec.id} runs {running} on its GPUs, of which the master has booked {booked}"
        seen["task on a GPU that is out of service"] += bool(running.keys() & agent.gpu_outages.keys())
        for launch_id, process in node.running.items():
            if process.launch.gpus:
                seen["GPU task under a later master"] += self._leader_at_start[launch_id] is not master
                seen["GPU task under a restarted agent"] += process.was_adopted


def _running_on(node):
    return sum((Counter(process.launch.gpus) for process in node.running.values()), Counter())
