"""The allocator's public face: checks its input, then drives the parts."""

import itertools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from evenhand.allocator import accepting, policy_checks, reports, rescinding
from evenhand.allocator.accepting import TaskRequest
from evenhand.allocator.census import Absence
from evenhand.allocator.explaining import Explainer, is_open
from evenhand.allocator.filters import DEFAULT_REFUSE_SECONDS, check_refuse_seconds, filter_end
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.quota import over_limit
from evenhand.allocator.records import Agent, Allocation, Client, Entry, Framework, Grant
from evenhand.allocator.reports import Usage
from evenhand.allocator.shares import Shares
from evenhand.allocator.vectors import MAX_SUM, fits
from evenhand.model.agents import AgentSpec
from evenhand.model.amounts import format_amount
from evenhand.model.demand import Demand, DemandStatus, check_entries
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.frameworks import checked_minimum, checked_roles
from evenhand.model.ranges import Ranges
from evenhand.model.reasons import ReasonKind, Waiting
from evenhand.model.resources import Resources
from evenhand.model.roles import DEFAULT_POLICY, RolePolicy, check_role
from evenhand.model.status import RoleDemand, RoleStatus

MinOffer = Sequence[Mapping[str, int]]
DEFAULT_MIN_OFFER: MinOffer = ({"cpus": 10, "mem": 32_000},)


class Allocator:
    """Shares agents between frameworks by hierarchical DRF; docs/allocation.md has the rules.

    It does no I/O and reads no clock: calls that depend on time take `now`, in seconds. A call that raises
    EvenhandError has changed nothing. Only `allocate` makes offers.
    """

    def __init__(self, *, min_offer: MinOffer = DEFAULT_MIN_OFFER) -> None:
        self._ledger = Ledger()
        self._frameworks: dict[str, Framework] = {}
        self._min_offer = checked_minimum(min_offer)
        self._ledger.pool.minimum = self._ledger.codec.minimum(self._min_offer)
        self._regained_agents: dict[Framework, None] = {}
        self._totals_changed = False

    # Agents

    def add_agent(self, spec: AgentSpec) -> None:
        ledger = self._ledger
        if spec.id in ledger.pool.by_id:
            raise EvenhandError(ErrorCode.CONFLICT, f"agent {quoted(spec.id)} already exists")
        if ledger.codec.learn(spec.resources):
            self._repack()
        total = ledger.codec.pack(spec.resources)
        assert total is not None
        if not fits(ledger.pool.total + total.total, ledger.codec.lanes.largest_sum):
            raise invalid("resources", f"the cluster's total would pass the maximum of {format_amount(MAX_SUM)}")
        if total.reserved and not ledger.pool.reservations:
            ledger.waiting.reservations_appeared(ledger.roles.by_name.values())
        agent = ledger.pool.add(spec, total)
        ledger.reserve(agent, 1)
        ledger.pool.set_active(agent, True)
        self._totals_changed = True

    def remove_agent(self, agent_id: str) -> None:
        """Its offers, tasks and filters vanish."""
        ledger, agent = self._ledger, self._agent(agent_id)
        ledger.pool.set_active(agent, False)
        ledger.withdraw_offers(list(agent.offers))
        for allocation in list(agent.tasks):
            ledger.end_task(allocation)
        for framework in self._frameworks.values():
            if framework.withheld:
                framework.withheld.discard(agent.slot)
            ledger.demand.forget_agent(agent, framework.clients.values())
        ledger.reserve(agent, -1)
        ledger.pool.remove(agent)
        self._totals_changed = True

    def set_agent_active(self, agent_id: str, active: bool) -> None:
        """An inactive agent gets no new offers, but still counts in the cluster's total."""
        self._ledger.pool.set_active(self._agent(agent_id), active)

    # Frameworks

    def add_framework(
        self,
        framework_id: str,
        roles: Sequence[str],
        *,
        suppressed: Collection[str] = (),
        min_offer: MinOffer | None = None,
    ) -> None:
        if framework_id in self._frameworks:
            raise EvenhandError(ErrorCode.CONFLICT, f"framework {quoted(framework_id)} already exists")
        framework = Framework(framework_id, minimum=self._ledger.pool.minimum)
        self._describe(framework, roles, suppressed, min_offer)
        self._frameworks[framework_id] = framework

    def update_framework(
        self,
        framework_id: str,
        roles: Sequence[str],
        *,
        suppressed: Collection[str] = (),
        min_offer: MinOffer | None = None,
    ) -> None:
        """Leaving a role withdraws its offers, demand and filters; its tasks stay charged. `roles` may be empty."""
        self._describe(self._framework(framework_id), roles, suppressed, min_offer)

    def remove_framework(self, framework_id: str) -> None:
        """Its offers and tasks are freed."""
        framework = self._framework(framework_id)
        self._describe(framework, (), (), None)
        for allocation in [each for client in framework.clients.values() for each in client.tasks]:
            self._ledger.end_task(allocation)
        self._regained_agents.pop(framework, None)
        del self._frameworks[framework_id]

    def request(self, framework_id: str, role: str, entries: Sequence[Demand]) -> list[DemandStatus]:
        """REQUEST_RESOURCES: replaces the demand in one role, and unsuppresses it."""
        client = self._client(self._framework(framework_id), "role", role)
        check_entries(entries)
        client.suppressed = False
        self._ledger.demand.replace(client, entries, self._ledger.last_serial)
        if any(entry.shape is None and not entry.constraints for entry in entries):
            self._ledger.demand.clear_filters(client)
        return reports.demand_statuses(self._ledger, client)

    def suppress(self, framework_id: str, roles: Sequence[str] = ()) -> None:
        """Here and in the next three calls, no roles means all the framework's roles."""
        self._set_suppressed(self._clients(framework_id, roles), True)

    def unsuppress(self, framework_id: str, roles: Sequence[str] = ()) -> None:
        self._set_suppressed(self._clients(framework_id, roles), False)

    def clear_filters(self, framework_id: str, roles: Sequence[str] = ()) -> None:
        for client in self._clients(framework_id, roles):
            self._ledger.demand.clear_filters(client)

    def revive(self, framework_id: str, roles: Sequence[str] = ()) -> None:
        self.clear_filters(framework_id, roles)
        self.unsuppress(framework_id, roles)

    def set_paused(self, framework_id: str, paused: bool) -> None:
        """Stops or resumes all offers to a framework, whatever it asks."""
        framework = self._framework(framework_id)
        if framework.paused != paused:
            framework.paused = paused
            for client in framework.clients.values():
                self._ledger.demand.refresh(client)

    def set_withheld(self, framework_id: str, agent_id: str, withheld: bool) -> None:
        """Stops or resumes offers of one agent to a framework, whatever it asks."""
        framework, slot = self._framework(framework_id), self._agent(agent_id).slot
        if withheld:
            framework.withheld.add(slot)
        else:
            framework.withheld.discard(slot)
            self._regained_agents[framework] = None

    # Roles

    @property
    def policies(self) -> dict[str, RolePolicy]:
        return self._ledger.roles.policies

    def policy(self, role: str) -> RolePolicy:
        known = self._ledger.roles.by_name.get(role)
        return (known and known.policy) or DEFAULT_POLICY

    def check_policies(self, changes: Mapping[str, RolePolicy | None], *, force: bool = False) -> None:
        """Raises what `set_policies` would."""
        ledger, before = self._ledger, self.policies
        for name in changes:
            check_role("role", name)
        if not _changes_quota(before, changes):
            return
        after = {name: policy for name, policy in {**before, **changes}.items() if policy is not None}
        policy_checks.check_tree(after)
        if not force:
            consumed, unpack = reports.consumption_without_offers(ledger), ledger.codec.lanes.unpack
            policy_checks.check_against_cluster(before, after, self.total, lambda name: unpack(consumed.get(name, 0)))

    def set_policies(self, changes: Mapping[str, RolePolicy | None], *, force: bool = False) -> None:
        """All or nothing; None drops a role's policy. Offers stay: see `offers_over_quota`."""
        self.check_policies(changes, force=force)
        quota_changed = _changes_quota(self.policies, changes)
        for name, policy in changes.items():
            self._ledger.roles.set_policy(name, policy)
        if quota_changed:
            self._ledger.reread_policies()

    def set_usage_known(self, known: bool) -> None:
        """While tasks may be missing from the books, roles under a limit get nothing and all guarantees are kept."""
        self._ledger.quota.usage_known = known
        self._ledger.reread_policies()

    # Offers and tasks

    @property
    def has_work(self) -> bool:
        """Whether `allocate` could make an offer now. Time alone changes that only at `next_filter_end`."""
        return bool(self._ledger.waiting.hopeful or self._ledger.pool.grown or self._regained_agents)

    @property
    def next_filter_end(self) -> float:
        """Infinity if there is no filter."""
        return self._ledger.demand.filter_ends.earliest

    def allocate(self, now: float, *, max_steps: int = sys.maxsize) -> list[Grant]:
        """One cycle. If `max_steps` cuts it short, `has_work` stays true and the next call goes on from there."""
        ledger = self._ledger
        self._rescale()
        ledger.demand.expire_filters(now)
        while self._regained_agents:
            for client in self._regained_agents.popitem()[0].clients.values():
                ledger.demand.refresh(client)
        return ledger.run_cycle(range(max_steps))

    def decline(
        self, offers: Grant | Iterable[Grant], now: float, refuse_seconds: float = DEFAULT_REFUSE_SECONDS
    ) -> None:
        """Returns one offer or many, each with a filter unless `refuse_seconds` is 0."""
        grants = (offers,) if isinstance(offers, Grant) else dict.fromkeys(offers)
        for grant in grants:
            _check_outstanding(grant)
        check_refuse_seconds(refuse_seconds)
        self._ledger.withdraw_offers(grants)
        if refuse_seconds:
            end, refuse = filter_end(now, refuse_seconds), self._ledger.demand.refuse
            for grant in grants:
                refuse(grant, grant.bundle, end)

    def accept(
        self, offers: Sequence[Grant], tasks: Sequence[TaskRequest], now: float, refuse_seconds: float | None = None
    ) -> list[Allocation | EvenhandError]:
        """Pools the offers, books the tasks that fit, in order, and returns the rest. Gives a result per task.

        By default what is left of a classic offer is filtered for 5 s, and what is left of a shaped one is not.
        """
        _check_poolable(offers)
        check_refuse_seconds(refuse_seconds)
        return accepting.accept(self._ledger, offers, tasks, now, refuse_seconds)

    def replace(
        self,
        room: Allocation,
        old_ports: Ranges,
        offers: Sequence[Grant],
        task: TaskRequest,
        now: float,
        refuse_seconds: float | None = None,
    ) -> Resources | EvenhandError:
        """Like `accept`, for a task that takes what it can of `room`, `old_ports` first. Gives the task's resources.

        The rest comes from the offers, of which there may be none, and is added to `room`. That never shrinks here.
        """
        _check_booked(room)
        if offers:
            _check_poolable(offers)
            if offers[0].client is not room.client or offers[0].agent is not room.agent:
                where = f"agent {quoted(room.agent_id)} and role {quoted(room.role)}"
                raise invalid("offer_ids", f"must be for {where}, like the task that is replaced")
        if not task.resources.scalars:
            raise invalid("tasks[0].resources", "must hold all that a replacing task needs, such as its cpus")
        check_refuse_seconds(refuse_seconds)
        return accepting.replace(self._ledger, room, old_ports, offers, task, now, refuse_seconds)

    def adopt(self, framework_id: str, role: str, agent_id: str, resources: Resources) -> Allocation:
        """Books a task that is already running. Limits do not apply, and the framework need not have the role."""
        ledger, framework, agent = self._ledger, self._framework(framework_id), self._agent(agent_id)
        check_role("role", role)
        bundle = ledger.codec.pack(resources)
        if bundle is None or not bundle.total or not agent.free.contains(bundle):
            raise EvenhandError(ErrorCode.DOES_NOT_FIT, f"{resources!s:.200} is not free on {agent_id}", "resources")
        client = framework.clients.get(role) or ledger.roles.add_client(framework, role)
        ledger.take(client, agent, bundle)
        return ledger.start_task(client, agent, bundle)

    def release(self, allocation: Allocation) -> None:
        _check_booked(allocation)
        self._ledger.end_task(allocation)

    def offers_over_quota(self) -> list[Grant]:
        """The offers that must go for limits and guarantees to hold, as far as offers can make them."""
        return rescinding.offers_over_quota(self._ledger)

    def offers_in_the_way(self, overdue: Collection[Grant]) -> list[Grant]:
        """Those of `overdue` that keep another framework's shaped demand waiting."""
        return rescinding.offers_in_the_way(self._ledger, overdue)

    # Reading

    @property
    def total(self) -> dict[str, int]:
        return self._ledger.codec.lanes.unpack(self._ledger.pool.total)

    def usage(self) -> Usage:
        return self._usage_of(client for each in self._frameworks.values() for client in each.clients.values())

    def framework_usage(self, framework_id: str) -> Usage:
        return self._usage_of(self._framework(framework_id).clients.values())

    def agent_usage(self, agent_id: str) -> Usage:
        agent = self._agent(agent_id)
        return reports.usage(self._ledger, agent.used, agent.total.total - agent.free.total)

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

    def explainer(self, absence: Absence) -> Explainer:
        """Explains many entries from one look at the agents. `absence` says why an inactive agent is so."""
        self._rescale()
        return Explainer(self._ledger, absence)

    def open_entries(self, framework_id: str) -> Iterator[Entry]:
        clients = self._framework(framework_id).clients.values()
        return (entry for client in clients if client.subscribed for entry in client.entries if is_open(entry))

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

    def _describe(
        self, framework: Framework, roles: Sequence[str], suppressed: Collection[str], min_offer: MinOffer | None
    ) -> None:
        ledger = self._ledger
        wanted = dict.fromkeys(checked_roles("roles", roles) if roles else ())
        min_offer = None if min_offer is None else checked_minimum(min_offer)
        suppressed = set(suppressed)
        if strangers := suppressed - wanted.keys():
            raise invalid("suppressed_roles", f"{quoted(min(strangers))} is not one of the framework's roles")
        for client in list(framework.clients.values()):
            if client.subscribed and client.role.name not in wanted:
                self._leave(client)
        if min_offer != framework.min_offer:
            framework.min_offer = min_offer
            self._reread_minimum(framework)
        for name in wanted:
            client = framework.clients.get(name) or ledger.roles.add_client(framework, name)
            client.suppressed = name in suppressed
            if client.subscribed:
                ledger.demand.refresh(client)
            else:
                client.subscribed = True
                ledger.demand.replace(client, None, ledger.last_serial)

    def _leave(self, client: Client) -> None:
        ledger = self._ledger
        ledger.demand.replace(client, (), ledger.last_serial)
        ledger.withdraw_offers(list(client.offers))
        client.subscribed = client.enabled = False
        ledger.remove_if_empty(client)

    def _set_suppressed(self, clients: Iterable[Client], suppressed: bool) -> None:
        for client in clients:
            if client.suppressed != suppressed:
                client.suppressed = suppressed
                self._ledger.demand.refresh(client)

    def _reread_minimum(self, framework: Framework) -> None:
        ledger, own = self._ledger, framework.min_offer
        framework.minimum = ledger.pool.minimum if own is None else ledger.codec.minimum(own)
        for client in framework.clients.values():
            ledger.demand.reread_minimum(client)

    def _repack(self) -> None:
        """A resource name has got a lane, which limits, shapes and minimums may have named all along."""
        ledger = self._ledger
        minimum = ledger.codec.minimum(self._min_offer)
        if minimum != ledger.pool.minimum:
            ledger.pool.minimum = minimum
            ledger.pool.refile_all()
        ledger.demand.repack_shapes()
        ledger.reread_policies()
        for framework in self._frameworks.values():
            self._reread_minimum(framework)

    def _rescale(self) -> None:
        if self._totals_changed:
            self._totals_changed = False
            self._ledger.ranking.rescale(Shares(self._ledger.pool.total, self._ledger.codec.lanes.scalar.values()))

    def _usage_of(self, clients: Iterable[Client]) -> Usage:
        used = held = 0
        for client in clients:
            used += client.used
            held += client.node.held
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


def _changes_quota(before: Mapping[str, RolePolicy], changes: Mapping[str, RolePolicy | None]) -> bool:
    return any(_quota_of(before.get(name)) != _quota_of(policy) for name, policy in changes.items())


def _quota_of(policy: RolePolicy | None) -> tuple[Mapping[str, int], Mapping[str, int]]:
    return ({}, {}) if policy is None else (policy.guarantee, policy.limit)


def _check_booked(allocation: Allocation) -> None:
    if allocation not in allocation.agent.tasks:
        raise EvenhandError(ErrorCode.NOT_FOUND, "the allocation was already released")


def _check_poolable(offers: Sequence[Grant]) -> None:
    if not offers or len(set(offers)) < len(offers):
        raise invalid("offer_ids", "must list at least one offer, and none twice")
    for offer in offers:
        _check_outstanding(offer)
        if offer.client is not offers[0].client or offer.agent is not offers[0].agent:
            raise invalid("offer_ids", "offers can be pooled only if they are for the same agent and role")


def _check_outstanding(offer: Grant) -> None:
    if offer not in offer.agent.offers:
        raise EvenhandError(ErrorCode.OFFER_GONE, "the offer is no longer outstanding")
