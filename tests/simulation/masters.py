"""The real master core, with a store that is slow, fills up and fences."""

import functools
import math
from collections import deque

from evenhand.master import MasterSettings
from evenhand.master.core.links import AgentLink
from evenhand.master.core.machine import MasterCore
from evenhand.master.core.stored import CLUSTER, decode_state, encode
from evenhand.model import ErrorCode, EvenhandError
from evenhand.model.events import Closed
from tests.simulation.world import connect

SETTINGS = MasterSettings(
    agent_timeout_seconds=8,
    offer_timeout_seconds=10,
    hold_after_seconds=1,
    hold_for_seconds=10,
    min_runtime_seconds=2,
    shard_dwell_seconds=3,
)
_HANG_UP = object()

_COUNTED_EVENTS = ("master.isolated", "master.reached", "agent.sick", "agent.recovered", "agent.gpu_")


class Store:
    def __init__(self, records):
        self.records = records
        self.leader = None
        self.is_full = False
        self.writes = 0

    def apply(self, records):
        self.writes += 1
        self.records = {key: record for key, record in {**self.records, **records}.items() if record is not None}


class MasterNode:
    """One term. A deposed one that has not noticed goes on serving until it tries to write."""

    def __init__(self, world, store, checks, number):
        self._world, self._store, self._checks = world, store, checks
        self.name = f"master{number}"
        state = decode_state(store.records)
        state.cluster = state.cluster.taken_over(world.now)
        store.apply({CLUSTER: encode(state.cluster)})
        store.leader = self
        self.core = MasterCore(SETTINGS, state, f"e{number}", world.now)
        self.alive = True
        self.paused_until = 0.0
        self.cut_off_until = 0.0
        self.on_step_down = None
        # The agents against which its being cut off must not count.
        self._spared = set()
        self.on_death = []
        self._streams = []
        self._wake_at = math.inf
        self._held_up = deque()
        self._slow_work_is_queued = False
        self.was_refused_a_write = False
        self.do(lambda: None)

    def open(self, client_name, token, *, agent):
        client, server = connect(self._world, client_name, self.name)
        stream = _Stream(server)
        self._streams.append(server)
        server.receive = lambda message: self.do(self._take, stream, message)
        server.on_break = lambda: self.do(self._take, stream, _HANG_UP)
        try:
            core = self.core
            stream.link = (
                core.open_agent_link(token, stream)
                if agent
                else core.open_framework_link(token, self._world.now, stream)
            )
        except EvenhandError as error:
            server.send(Closed(error))
            server.close()
        return client

    def cut_off(self, seconds):
        """Its pings find each peer gone in its own time."""
        world, ping_seconds = self._world, SETTINGS.ping_seconds
        self.cut_off_until = world.now + seconds
        connected = {agent_id for agent_id, agent in self.core.cluster.agents.items() if agent.link}
        self._spared = connected if len(connected) > 2 else set()
        for server in self._streams:
            for end in (server, server.other) if server.open else ():
                end.cut_at = min(end.cut_at, world.now)
                world.after(world.rng.uniform(1, 1.9) * ping_seconds, end.notice_break)

    def crash(self):
        self.alive = False
        for end in self._streams:
            end.close()
        for action in self.on_death:
            action()

    def do(self, action, *arguments):
        """Runs it, or if the master is paused, once that is over."""
        self._held_up.append(functools.partial(action, *arguments))
        if self._world.now >= self.paused_until:
            self._catch_up()
        elif len(self._held_up) == 1:
            self._world.at(self.paused_until, self._catch_up)

    def _catch_up(self):
        if self._world.now < self.paused_until:
            self._world.at(self.paused_until, self._catch_up)
            return
        while self.alive and self._held_up:
            self.core.set_time(self._world.now)
            self._held_up.popleft()()
            self._work()
            self._checks.master_stepped(self)
            if self.core.should_step_down and self.on_step_down and self is self._store.leader:
                self._world.note("isolated leader gave way")
                self.crash()
                self.on_step_down()

    def _take(self, stream, message):
        stream.inbox.append(message)
        self._feed(stream)

    def _feed(self, stream):
        link = stream.link
        while stream.inbox and not link.busy:
            message = stream.inbox.popleft()
            if message is _HANG_UP:
                self.core.drop(link)
            elif isinstance(link, AgentLink):
                self.core.report(link, message)
            else:
                self.core.call(link, *message)

    def _work(self):
        core, world = self.core, self._world
        while True:
            for write in core.journal.take_writes():
                world.after(world.delay(), self._write, write)
            if core.next_wake <= world.now:
                with self._checks.grants_watched(self):
                    core.run_timers()
            elif core.has_offers_to_make:
                with self._checks.grants_watched(self):
                    core.allocate()
            elif links := core.take_ready_links():
                for link in links:
                    self._flush(link)
            else:
                break
        for event in core.take_events_to_log():
            world.log(self.name, event.message)
            if event.kind.startswith(_COUNTED_EVENTS):
                world.seen[event.kind] += 1
            # A pause can spread the losses over so long that they no longer seem to be one.
            if event.kind == "agent.unreachable" and world.now < self.cut_off_until and not self.paused_until:
                assert event.agent_id not in self._spared, "a master that is cut off has blamed an agent"
            self._checks.policies.event_recorded(self, event)
        if core.has_slow_work and not self._slow_work_is_queued:
            self._slow_work_is_queued = True
            world.after(world.rng.uniform(0, 0.02), self.do, self._do_slow_work)
        if core.next_wake < self._wake_at:
            self._wake_at = core.next_wake
            world.at(self._wake_at, self._wake, self._wake_at)

    def _do_slow_work(self):
        self._slow_work_is_queued = False
        self.core.do_slow_work()

    def _wake(self, planned):
        if planned == self._wake_at:
            self._wake_at = math.inf
            self.do(lambda: None)

    def _flush(self, link):
        while getattr(link, "backlog", None):
            self.core.continue_backlog(link)
        for message in link.outbox if link.peer.end.open else ():
            link.peer.end.send(message)
        link.outbox.clear()
        if link.closed:
            link.peer.end.close()
        self._feed(link.peer)

    def _write(self, write):
        """It may land after the master has died, but not after another has taken over."""
        world, store = self._world, self._store
        if store.leader is not self:
            if self.alive:
                world.note("fenced write")
                self.crash()
        elif store.is_full:
            world.note("failed write")
            self.was_refused_a_write = True
            self.do(self.core.journal.settle, write, EvenhandError(ErrorCode.NOT_STORED, "the disk is full"))
        else:
            world.log(self.name, "stores", write.records)
            store.apply(write.records)
            world.after(world.delay(), self.do, self.core.journal.settle, write)


class _Stream:
    def __init__(self, end):
        self.end = end
        self.link = None
        self.inbox = deque()


class Masters:
    def __init__(self, world, store, checks):
        self._world, self._store, self._checks = world, store, checks
        self._all = []
        self.take_over()

    @property
    def leader(self):
        return self._store.leader if self._store.leader.alive else None

    @property
    def alive(self):
        return [master for master in self._all if master.alive]

    def pick(self):
        """A client cannot tell a deposed leader from the real one."""
        reachable = [master for master in self.alive if master.cut_off_until <= self._world.now]
        return self._world.rng.choice(reachable) if reachable else None

    def take_over(self):
        self._all.append(MasterNode(self._world, self._store, self._checks, len(self._all) + 1))
