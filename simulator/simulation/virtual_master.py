"""The master's real core, with a clock that jumps and a store that takes no time."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, cast

from evenhand.master.core.links import AgentLink, FrameworkLink
from evenhand.master.core.machine import MasterCore
from evenhand.master.core.settings import MasterSettings
from evenhand.master.core.stored import StoredCluster, StoredState, StoredToken
from evenhand.model import AgentSpec, FrameworkSpec, Principal, RolePolicy, TokenKind, calls
from evenhand.model.agent_messages import Confirm, Register
from evenhand.model.agents import gpus_of
from evenhand.model.terms import Term
from evenhand.wire.tokens import digest_of

_TOKEN = "simulation"


class Peer(Protocol):
    def receive(self, link: Any, messages: list[Any]) -> None: ...


class VirtualMaster:
    """`policies` are the roles' settings. Each of `roles` gets a token for its framework, and each of `owners` one."""

    def __init__(
        self,
        settings: MasterSettings,
        policies: Mapping[str, RolePolicy],
        roles: Iterable[str],
        owners: Iterable[str] = (),
    ) -> None:
        # Numbered, since a workload's names need not be fit for a token.
        self._token_of_role = {role: f"framework-{number}" for number, role in enumerate(roles)}
        self.token_of_owner = {owner: f"owner-{number}" for number, owner in enumerate(owners)}
        names = (_TOKEN, *self._token_of_role.values(), *self.token_of_owner.values())
        tokens = {name: StoredToken(Principal(name, TokenKind.ADMIN), digest_of(name), 0) for name in names}
        stored = StoredState(StoredCluster(Term(_TOKEN), b"", ""), dict(policies), tokens)
        settings = dataclasses.replace(settings, max_calls_per_second=10**9)
        self.core = MasterCore(settings, stored, "0", 0.0, watches_reasons=False, saves_usage=False)
        self.allocator = self.core.cluster.allocator
        self.now = 0.0
        self._call_ids = itertools.count(1)

    def attach(self, spec: AgentSpec, peer: Peer) -> AgentLink:
        link = self.core.open_agent_link(_TOKEN, peer)
        # An agent that lists no GPUs would be given only whole ones.
        for report in (Register(dataclasses.replace(spec, gpus=gpus_of(spec))), Confirm()):
            self.core.report(link, report)
            self.settle()
        return link

    def subscribe(self, role: str, peer: Peer) -> FrameworkLink:
        """The framework starts suppressed."""
        link = self.core.open_framework_link(self._token_of_role[role], self.now, peer)
        self.call(link, calls.Subscribe(FrameworkSpec("simulated", [role]), suppressed_roles=[role]))
        self.settle()
        return link

    def call(self, link: FrameworkLink, call: calls.Call) -> None:
        self.core.call(link, next(self._call_ids), call)

    def set_time(self, now: float) -> None:
        self.now = now
        self.core.set_time(now)

    def settle(self) -> float:
        """Does all that is due, and returns when more will be."""
        core = self.core
        while True:
            if core.has_offers_to_make:
                core.allocate()
            elif core.links_with_output:
                for link in core.take_ready_links():
                    messages = list(link.outbox)
                    link.outbox.clear()
                    cast(Peer, link.peer).receive(link, messages)
            elif writes := core.journal.take_writes():
                for write in writes:
                    core.journal.settle(write)
            elif core.has_slow_work:
                core.do_slow_work()
            elif (wake := core.next_wake) <= self.now:
                core.run_timers()
            else:
                core.take_events_to_log()
                return wake
