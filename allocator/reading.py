"""The half of the allocator's public face that changes nothing."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from evenhand.allocator import reports
from evenhand.allocator.census import Absence
from evenhand.allocator.explaining import Explainer, is_open
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import over_limit
from evenhand.allocator.records import Agent, Allocation, Client, Entry, Framework, Grant
from evenhand.allocator.reports import Usage
from evenhand.allocator.reviews import Reviews
from evenhand.allocator.shares import Shares
from evenhand.model.demand import DemandStatus
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.holds import HoldStatus
from evenhand.model.reasons import ReasonKind, Waiting
from evenhand.model.roles import check_role, lineage_of
from evenhand.model.status import RoleDemand, RoleStatus


class AllocatorReader:
    def __init__(self, ledger: Ledger, reviews: Reviews) -> None:
        self._ledger = ledger
        self._reviews = reviews
        self._frameworks: dict[str, Framework] = {}
        self._totals_changed = False

    @property
    def total(self) -> dict[str, int]:
        return self._ledger.codec.lanes.unpack(self._ledger.pool.total)

    def usage(self) -> Usage:
        return self._usage_of(client for each in self._frameworks.values() for client in each.clients.values())

    def framework_usage(self, framework_id: str) -> Usage:
        return self._usage_of(self._framework(framework_id).clients.values())

    def agent_usage(self, agent_id: str) -> Usage:
        agent = self._agent(agent_id)
        return reports.usage(
            self._ledger, agent.used, agent.total.total - agent.free.total - reports.kept_by(agent.holds)
        )

    def is_over_limit(self, allocation: Allocation) -> bool:
        """Whether its role, or one above that, holds more than its limit."""
        return any(map(over_limit, allocation.client.role.limiters))

    def may_be_over_limit(self, allocation: Allocation) -> bool:
        """Whether it is under a limit while the usage is not known."""
        return self._ledger.quota.is_on_hold(allocation.client.role)

    def has_spare_room(self, agent_id: str) -> bool:
        """Whether the agent is active, and what is free on it would make a classic offer."""
        return self._agent(agent_id).shelf is self._ledger.pool.offerable

    def offers_on(self, agent_id: str) -> Collection[Grant]:
        """A live view, oldest first."""
        return self._agent(agent_id).offers.keys()

    def demand_of(self, framework_id: str) -> list[RoleDemand]:
        return [reports.role_demand(self._ledger, client) for client in self._clients(framework_id, ())]

    def demand_status(self, framework_id: str, role: str, ids: Iterable[str]) -> list[DemandStatus]:
        """The counts of the entries among `ids` that exist. It does not work out `fits_no_agent`."""
        known = self._client(self._framework(framework_id), "role", role).entries_by_id
        return [reports.entry_status(known[each]) for each in ids if each in known and known[each].position is not None]

    def explain(self, framework_id: str) -> list[Waiting]:
        """Why each of the framework's open entries is not served. Call `allocate` first, or some will be READY."""
        explainer = self.explainer(lambda _: ReasonKind.AGENT_AWAY)
        return [explainer.explain(entry) for entry in self.open_entries(framework_id)]

    def explainer(self, absence: Absence, *, names_rivals: bool = True) -> Explainer:
        """Explains many entries from one look at the agents. `absence` says why an inactive agent is so."""
        self._rescale()
        return Explainer(self._ledger, absence, names_rivals=names_rivals)

    def open_entries(self, framework_id: str) -> Iterator[Entry]:
        clients = self._framework(framework_id).clients.values()
        return (entry for client in clients if client.subscribed for entry in client.entries if is_open(entry))

    def open_requests(self, framework_id: str) -> Iterator[Entry]:
        """The open entries that it has asked for, without its wish for classic offers where it has sent no request."""
        return (entry for entry in self.open_entries(framework_id) if entry.demand is not None)

    def withheld_from(self, framework_id: str, most: int) -> list[str]:
        slots = itertools.islice(self._framework(framework_id).withheld.slots(), most)
        return [self._ledger.pool.by_slot[slot].spec.id for slot in slots]

    def role(self, name: str) -> RoleStatus | None:
        self._rescale()
        return next(reports.role_statuses(self._ledger, name), None)

    def roles(self) -> Iterator[RoleStatus]:
        """A snapshot, parents first, that may be read a little at a time."""
        self._rescale()
        return reports.role_statuses(self._ledger)

    def holds(self) -> list[HoldStatus]:
        """Oldest first."""
        return list(map(self._reviews.holds.status, self._reviews.holds.all))

    def shard_of(self, framework_id: str, role: str) -> str:
        """Empty for the shared pool. A shard that lists the framework wins over the one with the nearest role."""
        return self._ledger.reach.shard_of(framework_id, self._framework(framework_id).name, lineage_of(role))

    def _rescale(self) -> None:
        if self._totals_changed:
            self._totals_changed = False
            self._ledger.ranking.rescale(Shares(self._ledger.pool.total, self._ledger.codec.lanes.scalar.values()))

    def _usage_of(self, clients: Iterable[Client]) -> Usage:
        used = held = 0
        for client in clients:
            used += client.used
            held += client.node.held - reports.kept_by(client.holds)
        return reports.usage(self._ledger, used, held)

    def _agent(self, agent_id: str) -> Agent:
        agent = self._ledger.pool.by_id.get(agent_id)
        if agent is None:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"there is no agent {quoted(agent_id)}")
        return agent

    def _framework(self, framework_id: str) -> Framework:
        framework = self._frameworks.get(framework_id)
        if framework is None:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"there is no framework {quoted(framework_id)}")
        return framework

    def _client(self, framework: Framework, field: str, role: str) -> Client:
        client = framework.clients.get(role)
        if client is None or not client.subscribed:
            check_role(field, role)
            raise invalid(field, f"{quoted(role)} is not one of the framework's roles")
        return client

    def _clients(self, framework_id: str, roles: Sequence[str]) -> list[Client]:
        framework = self._framework(framework_id)
        if not roles:
            return [client for client in framework.clients.values() if client.subscribed]
        return [self._client(framework, f"roles[{index}]", role) for index, role in enumerate(roles)]
