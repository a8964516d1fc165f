"""Drives the master's core by hand, in virtual time."""

import itertools

from evenhand.master import MasterSettings
from evenhand.master.core.machine import MasterCore
from evenhand.master.core.records import AgentLink, FrameworkLink
from evenhand.model import AgentSpec, Demand, FrameworkSpec, Offer, Resources, TaskSpec, TaskState, TaskUpdate, calls
from evenhand.model.agent_messages import Launch, Register, ReportedTask
from evenhand.model.events import Reply

ONE_CPU = Resources.parse("cpus:1;mem:128")


def task(task_id, resources=ONE_CPU, **options):
    return TaskSpec(task_id, "true", resources, **options)


class Driver:
    def __init__(self, epoch="e1", **settings):
        self.core = MasterCore(MasterSettings(**settings), epoch, 1000.0)
        self.operations, self.views = self.core.operations, self.core.views

    @property
    def now(self):
        return self.core.cluster.now

    def settle(self):
        core = self.core
        while True:
            if core.has_offers_to_make:
                core.allocate()
            elif core.next_wake <= self.now:
                core.run_timers()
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

    def agent(self, agent_id="a1", resources="cpus:4;mem:4096", **attributes):
        agent = Agent(self, AgentSpec(agent_id, Resources.parse(resources), attributes=attributes))
        agent.register()
        return agent

    def framework(self, name="f", role="*", *, demand=None, framework_id="", **options):
        """With `demand`, a number of one-CPU tasks, it gets no classic offers."""
        framework = Framework(self)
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
    def __init__(self, driver):
        super().__init__(driver)
        self.link = FrameworkLink(self)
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

    def request(self, count, shape=ONE_CPU, entry="work"):
        return self.call(calls.RequestResources("", [Demand(entry, shape, count)]))

    def offers(self):
        return self.take(Offer)

    def decline(self, offers, seconds=None):
        self.call(calls.Decline([offer.id for offer in offers], seconds))

    def accept(self, offers, *tasks, seconds=None):
        return self.call(calls.Accept([offer.id for offer in offers], tasks, seconds))

    def launch(self, task_id, **options):
        """Asks for one task, launches it, and returns its launch id."""
        self.request(1, entry=task_id)
        return self.accept(self.offers(), task(task_id, **options)).launches[0].launch_id

    def states(self):
        return [(update.task_id, update.state.name) for update in self.take(TaskUpdate)]

    def acknowledge(self, launch_id, sequence):
        self.call(calls.Acknowledge([(launch_id, sequence)]))


class Agent(Peer):
    def __init__(self, driver, spec):
        super().__init__(driver)
        self.spec = spec
        self.tasks = {}

    def register(self, rejoining=False):
        self.link = AgentLink(self)
        self.driver.core.report(self.link, Register(self.spec, list(self.tasks.values()), rejoining))
        self.driver.settle()

    def receive_launches(self):
        self.tasks |= {launch.launch_id: ReportedTask(launch, []) for launch in self.take(Launch)}

    def update(self, launch_id, state):
        """Recorded even while disconnected, as a real agent would."""
        self.receive_launches()
        reported = self.tasks[launch_id]
        sequence = len(reported.updates) + 1
        update = TaskUpdate(reported.launch.task.id, TaskState[state], launch_id, sequence, self.spec.id)
        reported.updates.append(update)
        self.driver.core.report(self.link, update)
        self.driver.settle()
        return update
