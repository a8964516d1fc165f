"""What must hold of gangs. A gang is whole while each member really runs, or has finished."""

import math
from collections import Counter, defaultdict

from evenhand.agent.core import Exited
from evenhand.model import TaskReason, TaskState

# A launch, a report of its failure, a kill and a signal may each take 4 s, and a process lingers for 2 s.
_KILL_SECONDS = 18
_REFUSALS = (TaskState.DROPPED, TaskState.ERROR)
_FINISHED = Exited(exit_code=0)


class GangChecks:
    def __init__(self, world, store, agents, jobs, lossy):
        self._world, self._store = world, store
        self._agents, self._jobs, self._lossy = agents, jobs, lossy
        self.by_id = {}
        self.last_start = 0.0
        # By task id.
        self._processes = {}
        # By master and gang, each member's record that it has had, by rank.
        self._records = defaultdict(dict)
        # Those that some master had a reason to stop, even if no member's ending shows it.
        self._stoppable = set()
        # For each that runs in part: how the leader is connected to its agents, and since when.
        self._in_part = {}

    # A gang is offered whole, and once

    def offered(self, entry_id, offer):
        gang, tasks = self.by_id[entry_id], {place.agent_id: place.tasks for place in offer.gang}
        assert sum(tasks.values()) == offer.entries[entry_id] == gang.size, f"{offer} is a part of a gang"
        assert max(tasks.values()) <= (gang.per_agent or gang.size), f"{offer} has too many on one agent"
        values = {self._agents[agent_id].spec.attributes.get(gang.same) for agent_id in tasks}
        assert len(values) == 1, f"{offer} is spread over {values}"
        self._world.seen["gang offered on several agents" if len(tasks) > 1 else "gang offered on one agent"] += 1

    def _check_offers(self, master, booked):
        offers = [offer for framework in master.core.cluster.frameworks.values() for offer in framework.offers.values()]
        offered = Counter(entry_id for offer in offers if offer.grant.gang for entry_id in offer.grant.entries)
        for entry_id, times in offered.items():
            assert times == 1 and self.by_id[entry_id] not in booked, f"{entry_id} is offered twice"

    # It is booked whole, and a master that knows it to be broken has ordered the end of each member

    def master_stepped(self, master):
        cluster, booked = master.core.cluster, {}
        for task in cluster.tasks.values():
            if member := task.launch.gang:
                gang = self._jobs[task.launch.task.id].gang
                records = booked[gang] = self._records[master, gang]
                known = records.setdefault(member.rank, task)
                assert known.launch.launch_id == task.launch.launch_id, f"{gang.id} is booked twice"
        self._check_offers(master, booked)
        for gang, records in booked.items():
            self._check_records(cluster, gang, list(records.values()))

    def _check_records(self, cluster, gang, tasks):
        is_incomplete = len(tasks) < gang.size
        is_own = tasks[0].launch.launch_id.startswith(f"t-{cluster.epoch}-")
        assert not (is_own and is_incomplete), f"{gang.id} is booked in part"
        live = [task for task in tasks if not task.latest.state.is_terminal]
        agents = [cluster.agents.get(agent_id) for agent_id in gang.agent_ids]
        if any(agent is None or agent.unreachable for agent in agents) or any(map(_has_own_kill, tasks)):
            self._stoppable.add(gang)
        if spared := [task.launch.task.id for task in live if task.kill is None]:
            causes = [task.launch.task.id for task in tasks if _is_lost(task)]
            assert not causes, f"{spared} run on, though the master has lost {causes}"
            assert not is_incomplete or cluster.awaited, f"{spared} run on, though the master lacks their peers"
            if not is_own and not is_incomplete and len(live) < gang.size:
                self._world.seen["gang with a finished member under a later master"] += 1
        elif live and is_incomplete:
            self._world.seen["incomplete gang stopped"] += 1

    # It runs in part for no longer than a kill takes, and never beside its own retry

    def task_started(self, process):
        launch, job = process.launch, self._jobs[process.launch.task.id]
        replaced = [each for each in self._processes.values() if each.launch.launch_id == launch.task.replaces]
        assert not replaced, f"{job.id} replaces a member of a gang"
        if gang := job.gang:
            assert not job.ending or job.ending.state not in _REFUSALS, f"{job.id} has started after {job.ending}"
            assert (launch.gang.rank, launch.gang.size) == (gang.members.index(job), gang.size), launch
            self._processes[job.id], self.last_start = process, self._world.now
            for earlier in (self.by_id[f"{gang.name}.{attempt}"] for attempt in range(gang.attempt)):
                # A task that was written off with its agent runs until that hears of it.
                assert self._agents_running(earlier) <= self._lossy, f"{gang.id} runs beside {earlier.id}"

    def keeps_waiting(self, launch):
        """Whether a task hangs instead of ending, as a real one does without its peers."""
        job = self._jobs[launch.task.id]
        return job.gang is not None and job.needs_peers and not self._is_whole(job.gang)

    def watch(self):
        now, leader, before, self._in_part = self._world.now, self._store.leader, self._in_part, {}
        for gang in self.by_id.values():
            if self._agents_running(gang) and not self._is_whole(gang) and (links := self._links(leader, gang)):
                earlier_links, since = before.get(gang, (None, now))
                since = max(since if earlier_links == links else now, leader.paused_until)
                self._in_part[gang] = links, since
                assert now - since <= _KILL_SECONDS, f"{gang.id} has run in part since {since:.1f}"
        self._world.after(1, self.watch)

    def _links(self, master, gang):
        """The master's links to the gang's agents, if it can know how the gang stands and reach a running member."""
        cluster, links = master.core.cluster, {}
        if not master.alive or cluster.awaited:
            return None
        for agent in filter(None, map(cluster.agents.get, gang.agent_ids)):
            if not agent.unreachable:
                if agent.link is None or not _is_sound(agent.link.peer.end):
                    return None
                links[agent.spec.id] = agent.link
        return links if self._agents_running(gang) & links.keys() else None

    def _agents_running(self, gang):
        processes = (self._processes.get(member.id) for member in gang.members)
        return {agent for agent, each in zip(gang.agent_ids, processes, strict=True) if each and each.outcome is None}

    def _is_whole(self, gang):
        processes = (self._processes.get(member.id) for member in gang.members)
        return all(process and process.outcome in (None, _FINISHED) for process in processes)

    # It is stopped only for a cause

    def ended(self, gang):
        endings = [member.ending for member in gang.members]
        if any(ending.state is TaskState.ERROR for ending in endings):
            # A refusal that was lost with its stream may end as GONE, but only a booking gives a launch id.
            assert not any(ending.launch_id for ending in endings), f"{gang.id} is booked in part"
        if any(ending.reason is TaskReason.GANG_BROKEN for ending in endings) and gang not in self._stoppable:
            others = [ending.state for ending in endings if ending.reason is not TaskReason.GANG_BROKEN]
            assert set(others) - {TaskState.FINISHED}, f"{gang.id} was stopped for nothing"
        for ending in endings:
            self._world.seen[f"gang member {ending.state.name} {ending.reason.name}"] += 1


def _has_own_kill(task):
    return task.kill is not None and task.kill.reason is not TaskReason.GANG_BROKEN


def _is_lost(task):
    if task.latest.state.is_terminal:
        return task.latest.state is not TaskState.FINISHED
    return task.kill is not None or task.agent.unreachable


def _is_sound(end):
    return all(each.open and each.cut_at == math.inf for each in (end, end.other))
