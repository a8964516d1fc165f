"""The real SDK session, under a framework that wants each of its jobs run once."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from evenhand.client.session import Session
from evenhand.model import (
    Demand,
    EvenhandError,
    HealthCheck,
    Offer,
    Resources,
    TaskReason,
    TaskSpec,
    TaskState,
    TaskUpdate,
    calls,
)
from tests.simulation.world import BROKEN

SHAPE = Resources.parse("cpus:1;mem:64")
LARGE = SHAPE + SHAPE
FOR_EVER = 10**7
_CHECK = HealthCheck("true")
_MOST_JOBS = 18


class Entry(NamedTuple):
    """A kind of job, which has an entry of demand to itself."""

    preemptible: bool = False
    large: bool = False
    owner: str = ""
    time_limit: float = 0
    endless: bool = False
    # In thousandths.
    gpus: int = 0

    @property
    def id(self):
        return (
            " ".join(name if value is True else str(value) for name, value in self._asdict().items() if value) or "work"
        )

    @property
    def shape(self):
        return (LARGE if self.large else SHAPE) + Resources(scalars={"gpus": self.gpus})

    def demand(self, count):
        options = {"owner": self.owner, "time_limit_seconds": self.time_limit, "endless": self.endless}
        return Demand(self.id, self.shape, count, preemptible=self.preemptible, **options)


@dataclass(eq=False)
class Job:
    id: str
    seconds: float
    code: int
    entry: Entry
    # The task's own, which is no longer than its entry's.
    time_limit: float = 0
    # Of its present launch; none while it waits.
    last: TaskUpdate | None = None
    kill_wanted: bool = False
    ending: TaskUpdate | None = None
    # It is to be replaced by a larger one, with the next offer of its agent.
    growth_wanted: bool = False
    is_successor: bool = False
    keep_room_seconds: float = 3
    gang: object = field(default=None, repr=False)
    # A member of a gang cannot finish while one of the others is missing.
    needs_peers: bool = True

    @property
    def preemptible(self):
        return self.entry.preemptible

    def spec(self, shape, demand_id=""):
        return TaskSpec(
            self.id,
            [str(self.seconds), str(self.code)],
            shape,
            health=_CHECK if self.seconds > 1 else None,
            keep_room_seconds=self.keep_room_seconds,
            demand_id=demand_id,
            owner=self.entry.owner,
            time_limit_seconds=self.time_limit,
            endless=self.entry.endless,
        )


class SchedulerNode:
    """Its jobs are its database, and outlive a restart. Only what is dropped, evicted or lost is tried again."""

    def __init__(self, world, masters, checks, spec, jobs, *, classic):
        self._world, self._masters, self._checks = world, masters, checks
        self.spec, self.jobs = spec, {}
        for job in jobs:
            self._add(job)
        self._classic = classic
        self._instances = itertools.count()
        self._dropped = []
        self.session = self._stream = None
        self.framework_id = ""
        self._start()

    @property
    def is_done(self):
        return all(job.ending for job in self.jobs.values())

    @property
    def can_hand_over(self):
        """Of two takeovers that race, the one that arrives last wins, even if its scheduler has died since."""
        return self.session is not None and self._stated

    def crash(self, down_seconds=None):
        self.session = None
        if self._stream is not None:
            self._stream.close()
        if down_seconds is not None:
            self._world.after(down_seconds, self._start)

    def submit(self, job):
        self._add(job)
        self._demand_changed()

    def _demand_changed(self):
        if self.session is not None and self._stated:
            self._state_demand()
            self._pump()

    def _add(self, job):
        self.jobs[job.id] = job
        self._checks.policies.jobs[job.id] = job

    def kill(self, job):
        job.kill_wanted = True
        if self.session is not None:
            self.session.kill(calls.Kill(job.id))
            self._pump()

    def replace(self, job):
        if self.session is not None and self._stated and self._replace(job, job.last):
            self._pump()
            return True

    def _replace(self, job, old, offers=()):
        """The successor is a job of its own, which waits for an offer like any other if it is dropped."""
        if not old.launch_id or len(self.jobs) >= _MOST_JOBS:
            return False
        entry = job.entry._replace(large=False, gpus=self._gpus_after(job, offers))
        successor = Job(f"{job.id}+{len(self.jobs)}", self._world.rng.choice([1, 3]), 0, entry, is_successor=True)
        successor.last = TaskUpdate(successor.id, TaskState.STAGING, agent_id=old.agent_id)
        self._add(successor)
        self._checks.may_kill(job.id)
        self.session.replace(old, successor.spec(entry._replace(large=bool(offers)).shape), offers)
        return True

    def _gpus_after(self, job, offers):
        """As much as the job has, or less, or a whole GPU if one is on offer."""
        if not job.entry.gpus:
            return 0
        if any(1000 in offer.gpus.values() for offer in offers):
            return 1000
        return self._world.rng.choice([job.entry.gpus, 250])

    def _start(self):
        self.session = Session(self.spec, self.framework_id, f"run{next(self._instances)}", lambda: self._world.now)
        self._stated = False
        for last in [*self._dropped, *(job.last for job in self.jobs.values() if job.last)]:
            self.session.inherit(last)
        self._dial(self.session)

    def _dial(self, session):
        if session is not self.session:
            return
        master = self._masters.pick()
        if master is None:
            self._world.after(0.5, self._dial, session)
            return
        self._stream = master.open(self.spec.name, self.spec.name, agent=False)
        self._stream.receive, self._stream.on_break = self._receive, lambda: self._lost(BROKEN)
        session.stream_opened()
        self._pump()

    def _lost(self, error):
        self._stream.close()
        self._stream = None
        self.session.stream_lost(error)
        self._world.after(self._world.rng.uniform(0.01, 0.5), self._dial, self.session)
        self._pump()

    def _receive(self, event):
        try:
            self.session.receive(event)
        except EvenhandError as error:
            self._lost(error)
        self._pump()

    def _pump(self):
        session = self.session
        assert not session.ended, session.error
        if session.connected and not self.framework_id:
            self.framework_id = session.framework_id
            self._checks.subscribed(self)
        if session.connected and not self._stated:
            self._stated = True
            self._state_demand()
        while self._stated and (event := session.next_event()):
            if isinstance(event, Offer):
                self._use(event)
            elif isinstance(event, TaskUpdate):
                self._follow(event)
        session.retry_postponed()
        for ticket in session.take_finished():
            assert ticket.error is None or ticket.own, ticket.error
        for numbered_call in session.take_outgoing() if self._stream else ():
            self._stream.send(numbered_call)

    def _waiting(self, entry_id):
        return [job for job in self.jobs.values() if not job.last and job.entry.id == entry_id]

    def _state_demand(self):
        if not self._classic:
            self.session.request(None, self._demand())

    def _demand(self):
        used = sorted({job.entry for job in self.jobs.values()}, key=lambda e: (e.preemptible, not e.large, e))
        return [entry.demand(len(self._waiting(entry.id))) for entry in used]

    def _use(self, offer):
        for job in self.jobs.values():
            if job.growth_wanted and job.last and job.last.agent_id == offer.agent_id and not job.ending:
                job.growth_wanted = False
                suits = offer.resources.contains(SHAPE) and offer.preemptible == job.preemptible
                owners = {each.entry.owner for each in self.jobs.values() if each.entry.id in offer.entries}
                if suits and owners <= {job.entry.owner} and self._replace(job, job.last, [offer]):
                    self._state_demand()
                    return
        fitting = int(min(offer.resources.amount("cpus"), offer.resources.amount("mem") / 64))
        entries = {"work": fitting} if self._classic else offer.entries
        jobs = [job for entry, units in entries.items() for job in self._waiting(entry)[:units]]
        for job in jobs:
            job.last = TaskUpdate(job.id, TaskState.STAGING, agent_id=offer.agent_id)
        if jobs:
            tasks = [job.spec(job.entry.shape, job.entry.id if len(entries) > 1 else "") for job in jobs]
            self.session.accept([offer], tasks, 1)
        else:
            self.session.decline([offer], 5)

    def _follow(self, update):
        job = self.jobs[update.task_id]
        self._world.log(self.spec.name, "sees", update)
        self._world.seen[f"{update.state.name} {update.reason.name}"] += 1
        assert not job.ending, f"{update} came after {job.ending}"
        if update.healthy is not None and job.last.launch_id == update.launch_id:
            self._world.seen["verdict"] += 1
            assert job.last.healthy is None or update.time >= job.last.time, f"{update} came after {job.last}"
        if update.state not in (TaskState.UNKNOWN, TaskState.UNREACHABLE):
            job.last = update
        if update.state.is_terminal:
            self._ended(job, update)
        elif update.state is TaskState.RUNNING and job.kill_wanted:
            self.session.kill(calls.Kill(job.id))

    def _ended(self, job, update):
        if update.state is TaskState.DROPPED:
            self._dropped.append(update)
            job.last = None
            self._state_demand()
        else:
            self._checks.task_ended(job, update)
            job.ending = update
            if update.reason is TaskReason.EVICTED or update.state is TaskState.GONE:
                self._add(Job(f"{job.id}~", min(job.seconds, 3), job.code, job.entry))
                self._state_demand()
            elif update.state is TaskState.FAILED and self._world.rng.random() < 0.2:
                self._replace(job, update)
