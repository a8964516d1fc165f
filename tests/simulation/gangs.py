"""A framework that runs its gangs over and over until they succeed in the calm. Only the master stops a broken one."""

import dataclasses
from dataclasses import dataclass, field

from evenhand.model import Resources, TaskReason, TaskState, TaskUpdate
from evenhand.model.gangs import by_rank
from tests.simulation.schedulers import Entry, Job, SchedulerNode

_MISFIT = Resources.parse("cpus:50;mem:64")


@dataclass(eq=False)
class Gang:
    """One attempt, which has an entry of demand to itself. It has `members` once it is launched."""

    name: str
    size: int
    entry: Entry = field(default_factory=Entry)
    per_agent: int = 0
    same: str = ""
    can_fit: bool = True
    attempt: int = 0
    members: list[Job] = field(default_factory=list, repr=False)
    agent_ids: list[str] = field(default_factory=list)

    @property
    def id(self):
        return f"{self.name}.{self.attempt}"

    @property
    def has_ended(self):
        return bool(self.members) and all(member.ending for member in self.members)

    def demand(self):
        options = {"gang": True, "per_agent": self.per_agent, "same": self.same}
        return dataclasses.replace(self.entry.demand(self.size), id=self.id, **options)


class GangSchedulerNode(SchedulerNode):
    def __init__(self, world, masters, checks, spec):
        # By entry id, the latest attempt of each.
        self.gangs = {}
        # It is called with the next gang that is launched.
        self.on_launch = None
        super().__init__(world, masters, checks, spec, [], classic=False)

    @property
    def unfinished_gangs(self):
        return [gang for gang in self.gangs.values() if gang.can_fit and not gang.has_ended]

    def submit_gang(self, gang):
        self._add_gang(gang)
        self._demand_changed()

    def kill(self, job):
        for member in job.gang.members if job.gang else ():
            self._checks.may_kill(member.id)
        super().kill(job)

    def _add_gang(self, gang):
        self.gangs[gang.id] = self._checks.gangs.by_id[gang.id] = gang

    def _demand(self):
        return [gang.demand() for gang in self.gangs.values() if not gang.members] + super()._demand()

    def _use(self, offer):
        if not offer.gang:
            assert not offer.entries.keys() & self._checks.gangs.by_id.keys(), f"{offer} is a part of a gang"
            super()._use(offer)
            return
        [entry_id] = offer.entries
        self._checks.gangs.offered(entry_id, offer)
        gang = self.gangs.get(entry_id)
        if gang is None or gang.members or self._world.fault(0.1):
            self.session.decline([offer], 1)
            return
        gang.agent_ids = [place.agent_id for place in by_rank(offer.gang)]
        gang.members = self._members_of(gang)
        for member, agent_id in zip(gang.members, gang.agent_ids, strict=True):
            member.last = TaskUpdate(member.id, TaskState.STAGING, agent_id=agent_id)
            self._add(member)
        shapes = [gang.entry.shape] * gang.size
        if self._world.fault(0.1):
            shapes[self._world.rng.randrange(gang.size)] = _MISFIT
        self.session.accept([offer], list(map(Job.spec, gang.members, shapes)), 1)
        if on_launch := self.on_launch:
            self.on_launch = None
            self._world.after(self._world.rng.uniform(0, 0.08), on_launch, gang)

    def _members_of(self, gang):
        """One of them may fail, or finish long before the others."""
        rng = self._world.rng
        seconds = rng.choice([1, 3] if self._world.calm else [3, 12, 12])
        members = [Job(f"{gang.id}-{rank}", seconds, 0, gang.entry, gang=gang) for rank in range(gang.size)]
        if rng.random() < 0.6:
            odd = rng.choice(members)
            odd.seconds, odd.code = rng.choice([0.01, 0.5, 2]), int(self._world.fault(0.4))
            odd.needs_peers = False
        return members

    def _ended(self, job, update):
        gang = job.gang
        if gang is None:
            super()._ended(job, update)
            return
        if update.state in (TaskState.DROPPED, TaskState.ERROR):
            assert not self._checks.starts[job.id], f"{job.id} has started, but {update}"
        elif update.reason is not TaskReason.GANG_BROKEN:
            self._checks.task_ended(job, update)
        job.ending = update
        if gang.has_ended:
            self._checks.gangs.ended(gang)
            del self.gangs[gang.id]
            if not self._world.calm or any(each.ending.state is not TaskState.FINISHED for each in gang.members):
                self._add_gang(dataclasses.replace(gang, attempt=gang.attempt + 1, members=[], agent_ids=[]))
            self._state_demand()
