"""Drives the master's core by hand, in virtual time."""

import itertools

from evenhand.master import MasterSettings
from evenhand.master.core.machine import MasterCore
from evenhand.master.core.stored import CLUSTER, TOKEN, StoredCluster, StoredToken, decode_state, encode
from evenhand.model import (
    AgentSpec,
    Demand,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    Offer,
    Principal,
    Resources,
    TaskSpec,
    TaskState,
    TaskUpdate,
    TokenKind,
    calls,
)
from evenhand.model.agent_messages import Confirm, Launch, Register, ReportedTask
from evenhand.model.events import Closed, Reply
from evenhand.model.terms import Term
from evenhand.wire.tokens import digest_of

ONE_CPU = Resources.parse("cpus:1;mem:128")
ADMIN = Principal("admin", TokenKind.ADMIN)


def first_records():
    cluster = StoredCluster(Term("test"), b"secret", "")
    return {CLUSTER: encode(cluster), TOKEN + "admin": encode(StoredToken(ADMIN, digest_of("admin"), 0))}


def task(task_id, resources=ONE_CPU, **options):
    return TaskSpec(task_id, "true", resources, **options)


class Driver:
    """`records` is the store. Writes fail while `disk_is_full`, and wait in `writes` while `disk_is_stuck`."""

    def __init__(self, **settings):
        self.settings = MasterSettings(**settings)
        self.records = first_records()
        self.disk_is_full = self.disk_is_stuck = False
        self.operations = Operator(self)
        self._epochs = itertools.count(1)
        self._start(1000.0)

    def _start(self, now):
        state = decode_state(self.records)
        state.cluster = state.cluster.taken_over(now)
        self.records[CLUSTER] = encode(state.cluster)
        self.core = MasterCore(self.settings, state, f"e{next(self._epochs)}", now)
        self.views, self.writes = self.core.views, []

    def restart(self, after_seconds=1):
        """A crash: only the store is left."""
        self._start(self.now + after_seconds)
        self.settle()

    def perform(self, change):
        outcomes = []
        self.core.journal.run(change, outcomes.append)
        self.settle()
        [outcome] = outcomes
        if isinstance(outcome, EvenhandError):
            raise outcome
        return outcome

    def token(self, name, kind="user", *, replace=False, **rights):
        """The token's text is its principal's name."""
        principal = Principal(name, TokenKind(kind), **rights)
        self.perform(self.core.tokens.create(StoredToken(principal, digest_of(name), self.now), replace=replace))
        return principal

    def _store(self, write):
        if self.disk_is_full:
            self.core.journal.settle(write, EvenhandError(ErrorCode.NOT_STORED, "the disk is full"))
            return
        self.records = {key: record for key, record in {**self.records, **write.records}.items() if record is not None}
        self.core.journal.settle(write)

    @property
    def now(self):
        return self.core.cluster.now

    def settle(self):
        core = self.core
        while True:
            self.writes += core.journal.take_writes()
            if self.writes and not self.disk_is_stuck:
                self._store(self.writes.pop(0))
            elif core.has_offers_to_make:
                core.allocate()
            elif core.next_wake <= self.now:
                core.run_timers()
            elif core.has_slow_work:
                core.do_slow_work()
            elif links := core.take_ready_links():
                for link in links:
                    while getattr(link, "backlog", None):
                        core.continue_backlog(link)
                    link.peer.inbox += link.outbox
                    link.outbox.clear()
            else:
                return

    def advance(self, seconds):
        end = self.now + seconds
        self.settle()
        while self.core.next_wake <= end:
            self.core.set_time(self.core.next_wake)
            self.settle()
        self.core.set_time(end)

    def agent(self, agent_id="a1", resources="cpus:4;mem:4096", *, token="admin", key="", gpus=(), **attributes):
        agent = Agent(self, AgentSpec(agent_id, Resources.parse(resources), "", attributes, gpus), token, key)
        agent.register()
        return agent

    def framework(self, name="f", role="*", *, demand=None, framework_id="", token="admin", **options):
        """With `demand`, a number of one-CPU tasks, it gets no classic offers."""
        framework = Framework(self, token)
        suppressed = [] if demand is None else [role]
        reply = framework.call(calls.Subscribe(FrameworkSpec(name, [role], **options), framework_id, suppressed))
        framework.id = reply.framework_id
        if demand:
            framework.request(demand)
        return framework

    def role(self, name):
        return next(role for role in self.core.cluster.allocator.roles() if role.name == name)

    @property
    def used(self):
        return self.views.cluster("").used


class Operator:
    """The core's operations, each run to its end."""

    def __init__(self, driver):
        self._driver = driver

    def __getattr__(self, name):
        begin = getattr(self._driver.core.operations, name)
        return lambda *arguments, **options: self._driver.perform(begin(*arguments, **options))


class Peer:
    def __init__(self, driver):
        self.driver = driver
        self.inbox = []

    def take(self, kind):
        self.driver.settle()
        taken = [each for each in self.inbox if isinstance(each, kind)]
        self.inbox = [each for each in self.inbox if not isinstance(each, kind)]
        return taken

    def disconnect(self):
        self.driver.core.drop(self.link)
        self.driver.settle()


class Framework(Peer):
    def __init__(self, driver, token="admin", is_local=False):
        super().__init__(driver)
        self.link = driver.core.open_framework_link(token, driver.now, self, is_local=is_local)
        self.call_ids = itertools.count(1)

    def try_call(self, call):
        call_id = next(self.call_ids)
        self.driver.core.call(self.link, call_id, call)
        [reply] = self.take(Reply)
        assert reply.call_id == call_id
        return reply

    def call(self, call):
        reply = self.try_call(call)
        assert reply.error is None, reply.error
        return reply

    def request(self, count, shape=ONE_CPU, entry="work", **options):
        return self.call(calls.RequestResources("", [Demand(entry, shape, count, **options)]))

    def offers(self):
        return self.take(Offer)

    def decline(self, offers, seconds=None):
        self.call(calls.Decline([offer.id for offer in offers], seconds))

    def accept(self, offers, *tasks, seconds=None):
        return self.call(calls.Accept([offer.id for offer in offers], tasks, seconds))

    def launch(self, task_id, preemptible=False, **options):
        """Asks for one task, launches it, and returns its launch id."""
        self.request(1, entry=task_id, preemptible=preemptible)
        return self.accept(self.offers(), task(task_id, **options)).launches[0].launch_id

    def replace(self, launch_id, task_id, resources=ONE_CPU, offers=(), **options):
        [result] = self.accept(offers, task(task_id, resources, replaces=launch_id, **options)).launches
        return result

    def states(self):
        return [(update.task_id, update.state.name) for update in self.take(TaskUpdate)]

    def acknowledge(self, launch_id, sequence):
        self.call(calls.Acknowledge([(launch_id, sequence)]))


class Agent(Peer):
    def __init__(self, driver, spec, token="admin", key=""):
        super().__init__(driver)
        self.spec, self.token, self.key = spec, token, key
        self.tasks = {}

    def register(self, rejoining=False, confirms=True, **fields):
        self.link = self.driver.core.open_agent_link(self.token, self)
        message = Register(self.spec, list(self.tasks.values()), rejoining, key=self.key, **fields)
        self.driver.core.report(self.link, message)
        self.driver.settle()
        if confirms and self.link.agent:
            self.driver.core.report(self.link, Confirm())
            self.driver.settle()

    def refusal(self):
        [closed] = self.take(Closed)
        return closed.error

    def receive_launches(self):
        self.tasks |= {launch.launch_id: ReportedTask(launch, []) for launch in self.take(Launch)}

    def update(self, launch_id, state, **fields):
        """Recorded even while disconnected, as a real agent would."""
        self.receive_launches()
        reported = self.tasks[launch_id]
        sequence = len(reported.updates) + 1
        update = TaskUpdate(reported.launch.task.id, TaskState[state], launch_id, sequence, self.spec.id, **fields)
        reported.updates.append(update)
        self.driver.core.report(self.link, update)
        self.driver.settle()
        return update
