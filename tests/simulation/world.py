"""Virtual time, a seeded source of chance, and a network that delays, repeats and drops."""

import heapq
import itertools
import random
from collections import Counter

from evenhand.model import ErrorCode, EvenhandError, TaskState, TaskUpdate, calls
from evenhand.model.agent_messages import Forget, KillLaunch, Launch

BROKEN = EvenhandError(ErrorCode.UNAVAILABLE, "the stream broke")
# What the protocol says may come twice.
_REPEATABLE = (TaskUpdate, Launch, KillLaunch, Forget, calls.Acknowledge)


class World:
    def __init__(self, seed, trace=False):
        self.rng = random.Random(seed)
        self.now = 1000.0
        self.calm = False
        # How often each fault and each rare path has happened.
        self.seen = Counter()
        self.connections = []
        self._trace = trace
        self._agenda = []
        self._serials = itertools.count()

    def log(self, *words):
        if self._trace:
            print(f"{self.now:10.4f}", *words)

    def note(self, what, *details):
        self.seen[what] += 1
        self.log("==", what, *details)

    def at(self, time, action, *arguments):
        heapq.heappush(self._agenda, (time, next(self._serials), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def step(self):
        time, _, action, arguments = heapq.heappop(self._agenda)
        self.now = max(self.now + 1e-6, time)
        action(*arguments)

    def fault(self, chance):
        return not self.calm and self.rng.random() < chance

    def delay(self):
        """Of a message or a write."""
        return self.rng.uniform(0.2, 4) if self.fault(0.04) else self.rng.uniform(0.001, 0.05)


class End:
    """One end of a stream. What it sends arrives in order, if at all."""

    def __init__(self, world, name):
        self._world = world
        self.name = name
        self.other = self.receive = self.on_break = None
        self.open = True
        self.cut_at = float("inf")
        self._last_arrival = 0.0
        self._sent = []

    def send(self, message):
        world = self._world
        self._post(self.other._arrive, message)
        if _may_repeat(message[1] if type(message) is tuple else message):
            self._sent.append(message)
            if world.fault(0.05):
                world.note("duplicate")
                self._post(self.other._arrive, world.rng.choice(self._sent[-3:]))

    def close(self):
        """What was sent may still arrive, and then the other end is told."""
        if self.open:
            self.open = False
            self._post(self.other.notice_break)

    def notice_break(self):
        if self.open:
            self.open = False
            self.on_break()

    def _post(self, action, *arguments):
        self._last_arrival = max(self._last_arrival, self._world.now + self._world.delay())
        self._world.at(self._last_arrival, action, *arguments)

    def _arrive(self, message):
        if self.open and self._world.now < self.cut_at:
            self._world.log(self.other.name, "->", self.name, message)
            self.receive(message)


def _may_repeat(message):
    """Only its place in the stream says how new an unnumbered verdict on a task's health is."""
    is_verdict = isinstance(message, TaskUpdate) and message.state is TaskState.RUNNING and not message.sequence
    return isinstance(message, _REPEATABLE) and not is_verdict


def connect(world, client_name, server_name):
    client, server = End(world, client_name), End(world, server_name)
    client.other, server.other = server, client
    world.connections = [*(end for end in world.connections if end.open), client]
    return client, server


def cut(world, end):
    """Each direction goes dead at its own moment, and each end finds out at its own."""
    for each in (end, end.other):
        dead_in = world.rng.choice([0, 0, world.rng.uniform(0, 3)])
        each.cut_at = min(each.cut_at, world.now + dead_in)
        world.after(dead_in + world.rng.choice([0.01, 0.01, 1, 6]), each.notice_break)
