"""The allocator's public face: checks its input, then drives the parts."""

import sys
from collections.abc import Collection, Generator, Iterable, Mapping, Sequence

from evenhand.allocator import accepting, policy_changes, reports, rescinding
from evenhand.allocator.accepting import TaskRequest
from evenhand.allocator.filters import DEFAULT_REFUSE_SECONDS, check_refuse_seconds, filter_end
from evenhand.allocator.holding_checks import check_booked, check_outstanding, check_poolable
from evenhand.allocator.holds import Notice
from evenhand.allocator.ledger import Ledger
from evenhand.allocator.previewing import Outcome, Shapes, preview
from evenhand.allocator.reading import AllocatorReader
from evenhand.allocator.records import Allocation, Client, Framework, Grant, Hold
from evenhand.allocator.reviews import Reviews
from evenhand.allocator.snapshot import Snapshot
from evenhand.allocator.steps import finished
from evenhand.allocator.vectors import MAX_SUM, fits
from evenhand.model.agents import AgentSpec
from evenhand.model.amounts import format_amount
from evenhand.model.checks import check_seconds
from evenhand.model.demand import Demand, DemandStatus, check_entries
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.frameworks import checked_minimum, checked_roles
from evenhand.model.ranges import Ranges
from evenhand.model.resources import Resources
from evenhand.model.roles import DEFAULT_POLICY, RolePolicy, check_role
from evenhand.model.shards import ShardSpec, check_shards

MinOffer = Sequence[Mapping[str, int]]
DEFAULT_MIN_OFFER: MinOffer = ({"cpus": 10, "mem": 32_000},)


class Allocator(AllocatorReader):
    """Shares agents between frameworks by hierarchical DRF; docs/reference/allocation.md has the rules.

    It does no I/O and reads no clock: calls that depend on time take `now`, in seconds. A call that raises
    EvenhandError has changed nothing. Only `allocate` makes offers, and only `review` holds room or evicts.
    """

    def __init__(
        self,
        *,
        min_offer: MinOffer = DEFAULT_MIN_OFFER,
        hold_after_seconds: float = 30.0,
        hold_for_seconds: float = 900.0,
        min_runtime_seconds: float = 60.0,
    ) -> None:
        check_seconds("hold_after_seconds", hold_after_seconds)
        check_seconds("hold_for_seconds", hold_for_seconds)
        check_seconds("min_runtime_seconds", min_runtime_seconds)
        ledger = Ledger()
        super().__init__(ledger, Reviews(ledger, hold_after_seconds, hold_for_seconds, min_runtime_seconds))
        self._min_offer = checked_minimum(min_offer)
        self._ledger.pool.minimum = self._ledger.codec.minimum(self._min_offer)
        self._regained_agents: dict[Framework, None] = {}

    # Agents

    def add_agent(self, spec: AgentSpec) -> None:
        ledger = self._ledger
        if spec.id in ledger.pool.by_id:
            raise EvenhandError(ErrorCode.CONFLICT, f"agent {quoted(spec.id)} already exists")
        if ledger.codec.learn(spec.resources, ledger.pool.total):
            self._repack()
        total = ledger.codec.pack(spec.resources)
        assert total is not None
        if not fits(ledger.pool.total + total.total, ledger.codec.lanes.largest_sum):
            raise invalid("resources", f"the cluster's total would pass the maximum of {format_amount(MAX_SUM)}")
        if total.reserved and not ledger.pool.reservations:
            ledger.waiting.reservations_appeared(ledger.roles.by_name.values())
        agent = ledger.pool.add(spec, total)
        ledger.waiting.agent_joined(total.total)
        ledger.reach.add(agent)
        ledger.reserve(agent, 1)
        ledger.pool.set_active(agent, True)
        self._totals_changed = True

    def remove_agent(self, agent_id: str) -> None:
        """Its offers, tasks and filters vanish."""
        ledger, agent = self._ledger, self._agent(agent_id)
        ledger.pool.set_active(agent, False)
        self._recheck(agent.holds)
        ledger.withdraw_offers(list(agent.offers))
        for allocation in list(agent.tasks):
            ledger.end_task(allocation)
        for framework in self._frameworks.values():
            if framework.withheld:
                framework.withheld.discard(agent.slot)
            ledger.demand.forget_agent(agent, framework.clients.values())
        ledger.reserve(agent, -1)
        ledger.reach.remove(agent)
        ledger.pool.remove(agent)
        self._totals_changed = True

    def set_agent_active(self, agent_id: str, active: bool) -> None:
        """An inactive agent gets no new offers, but still counts in the cluster's total."""
        agent = self._agent(agent_id)
        self._ledger.pool.set_active(agent, active)
        self._recheck(agent.holds)

    # Shards

    def set_shards(self, specs: Sequence[ShardSpec]) -> None:
        """Agents of a shard that is dropped return to the shared pool. Offers stay: see `offers_out_of_reach`."""
        check_shards(specs)
        self._ledger.reach.set_shards(specs, self._ledger.pool.by_id.values())
        self._place_again(self._frameworks.values())

    def set_shard_of_agent(self, agent_id: str, name: str) -> None:
        """The empty name is the shared pool, where every agent starts."""
        ledger, agent = self._ledger, self._agent(agent_id)
        if not ledger.reach.has_shard(name):
            raise EvenhandError(ErrorCode.NOT_FOUND, f"there is no shard {quoted(name)}")
        if agent.shard != name:
            ledger.reach.remove(agent)
            ledger.reach.add(agent, name)
            if agent.active:
                ledger.pool.grown[agent] = None
            self._recheck(agent.holds)

    def set_framework_name(self, framework_id: str, name: str) -> None:
        """A shard may list it by this."""
        framework = self._framework(framework_id)
        if framework.name != name:
            framework.name = name
            if self._ledger.reach.is_in_use:
                self._place_again([framework])

    def offers_out_of_reach(self) -> list[Grant]:
        """Those on agents that their frameworks may no longer use."""
        clients = (client for each in self._frameworks.values() for client in each.clients.values())
        return [
            grant
            for client in clients
            for grant in client.offers
            if not self._ledger.reach.may_use(client, grant.agent)
        ]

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
        self._recheck(client.holds)
        if any(entry.shape is None and not entry.constraints for entry in entries):
            self._ledger.demand.clear_filters(client)
        return reports.demand_statuses(self._ledger, client)

    def reshape(self, framework_id: str, role: str, shapes: Mapping[str, Resources]) -> list[Grant]:
        """Gives entries, by id, other shapes. Their counts stay. Returns the offers that were made for the old ones."""
        client = self._client(self._framework(framework_id), "role", role)
        outdated = self._ledger.demand.reshape(client, shapes, self._ledger.last_serial)
        self._recheck(client.holds)
        return outdated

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
                self._recheck(client.holds)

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
        policy_changes.check(self._ledger, changes, force=force)

    def set_policies(self, changes: Mapping[str, RolePolicy | None], *, force: bool = False) -> None:
        """All or nothing; None drops a role's policy. Offers stay: see `offers_over_quota`."""
        self.check_policies(changes, force=force)
        policy_changes.apply(self._ledger, self._reviews, changes)

    def preview_policies(
        self, changes: Mapping[str, RolePolicy | None], now: float, *, force: bool = False, shapes: Shapes | None = None
    ) -> Generator[None, None, Outcome]:
        """Raises what `set_policies` would, or gives short steps that return what it would do now.

        They work on copies, so the allocator may be used between them. `shapes` has, by framework and role, what
        `reshape` would be given after the change.
        """
        self.check_policies(changes, force=force)
        return preview(Snapshot(self._ledger, self._reviews, self._frameworks.values()), changes, shapes or {}, now)

    def set_usage_known(self, known: bool) -> None:
        """While tasks may be missing from the books, roles under a limit get nothing and all guarantees are kept."""
        self._ledger.quota.usage_known = known
        self._ledger.reread_policies()
        self._recheck(self._reviews.holds.all)

    # Offers and tasks

    @property
    def has_work(self) -> bool:
        """Whether `allocate` could make an offer now. Time alone changes that only at `next_filter_end`."""
        ledger, has_loans = self._ledger, self._reviews.large_tasks.borrowers
        return bool(ledger.waiting.hopeful or ledger.pool.grown or self._regained_agents or has_loans)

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
        return self._reviews.before_cycle(now) + ledger.run_cycle(range(max_steps))

    @property
    def next_review(self) -> float:
        """When to call `review`, once `has_work` is false. Infinity if nothing is due."""
        return self._reviews.next_at

    def review(self, now: float) -> None:
        """Begins and ends holds, and decides evictions. Call `allocate` next, and act on `take_notices`."""
        self._rescale()
        self._reviews.review(now)

    @property
    def has_notices(self) -> bool:
        return bool(self._reviews.holds.notices)

    def take_notices(self) -> list[Notice]:
        """The holds that have begun and ended since the last call, and the evictions to carry out, in order."""
        notices, self._reviews.holds.notices = self._reviews.holds.notices, []
        return notices

    def decline(
        self, offers: Grant | Iterable[Grant], now: float, refuse_seconds: float = DEFAULT_REFUSE_SECONDS
    ) -> None:
        """Returns one offer or many, each with a filter unless `refuse_seconds` is 0."""
        grants = (offers,) if isinstance(offers, Grant) else dict.fromkeys(offers)
        for grant in grants:
            check_outstanding(grant)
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
        check_poolable(offers)
        check_refuse_seconds(refuse_seconds)
        self._reviews.is_stirred = True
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
        check_booked(room)
        if offers:
            check_poolable(offers)
            if offers[0].client is not room.client or offers[0].agent is not room.agent:
                where = f"agent {quoted(room.agent_id)} and role {quoted(room.role)}"
                raise invalid("offer_ids", f"must be for {where}, like the task that is replaced")
            if offers[0].preemptible != room.preemptible:
                raise invalid("offer_ids", "must be preemptible exactly if the task that is replaced is")
        if not task.resources.scalars:
            raise invalid("tasks[0].resources", "must hold all that a replacing task needs, such as its cpus")
        check_refuse_seconds(refuse_seconds)
        return accepting.replace(self._ledger, room, old_ports, offers, task, now, refuse_seconds)

    def adopt(
        self, framework_id: str, role: str, agent_id: str, resources: Resources, preemptible_since: float | None = None
    ) -> Allocation:
        """Books a task that is already running. Limits do not apply, and the framework need not have the role.

        `preemptible_since` is its start, if it is preemptible.
        """
        ledger, framework, agent = self._ledger, self._framework(framework_id), self._agent(agent_id)
        check_role("role", role)
        bundle = ledger.codec.pack(resources)
        if (
            bundle is None
            or not bundle.total
            or not sum((each.kept for each in agent.holds), agent.free).contains(bundle)
        ):
            raise EvenhandError(ErrorCode.DOES_NOT_FIT, f"{resources!s:.200} is not free on {agent_id}", "resources")
        client = framework.clients.get(role) or ledger.roles.add_client(framework, role)
        preemptible = preemptible_since is not None
        # What runs already comes before what is held. The next cycle gathers again.
        for hold in agent.holds:
            self._reviews.holds.let_go(hold)
        ledger.take(client, agent, bundle, preemptible)
        self._reviews.is_stirred = True
        return ledger.start_task(client, agent, bundle, preemptible, preemptible_since or 0.0)

    def resize(self, allocation: Allocation, resources: Resources) -> None:
        """Books `resources` for a running task in place of what it has. It keeps its start time and any loan.

        As in `adopt`, limits do not apply, and it comes before what is held.
        """
        check_booked(allocation)
        agent, bundle = allocation.agent, self._ledger.codec.pack(resources)
        available = sum((each.kept for each in agent.holds), agent.free) + allocation.bundle
        if bundle is None or not bundle.total or not available.contains(bundle):
            message = f"{resources!s:.200} is not free on {allocation.agent_id}"
            raise EvenhandError(ErrorCode.DOES_NOT_FIT, message, "resources")
        for hold in agent.holds:
            self._reviews.holds.let_go(hold)
        self._reviews.is_stirred = True
        self._ledger.resize_task(allocation, bundle)

    def release(self, allocation: Allocation) -> None:
        check_booked(allocation)
        self._ledger.end_task(allocation)

    def offers_over_quota(self) -> list[Grant]:
        """The offers that must go for limits and guarantees to hold, as far as offers can make them."""
        return finished(rescinding.offers_over_quota(self._ledger))

    def offers_in_the_way(self, overdue: Collection[Grant]) -> list[Grant]:
        """Those of `overdue` that keep another framework's shaped demand waiting."""
        return rescinding.offers_in_the_way(self._ledger, overdue)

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
                self._recheck(client.holds)
            else:
                client.subscribed = True
                ledger.reach.place(client)
                ledger.demand.replace(client, None, ledger.last_serial)

    def _leave(self, client: Client) -> None:
        ledger = self._ledger
        ledger.demand.replace(client, (), ledger.last_serial)
        self._recheck(client.holds)
        ledger.withdraw_offers(list(client.offers))
        client.subscribed = client.enabled = False
        ledger.remove_if_empty(client)

    def _set_suppressed(self, clients: Iterable[Client], suppressed: bool) -> None:
        for client in clients:
            if client.suppressed != suppressed:
                client.suppressed = suppressed
                self._ledger.demand.refresh(client)
                self._recheck(client.holds)

    def _recheck(self, holds: Collection[Hold]) -> None:
        """After any change that a review should see."""
        self._reviews.is_stirred = True
        if holds:
            self._reviews.holds.end_unwanted(holds)

    def _place_again(self, frameworks: Iterable[Framework]) -> None:
        for client in (client for framework in frameworks for client in framework.clients.values()):
            self._ledger.reach.place(client)
            self._ledger.demand.refresh(client)
            self._recheck(client.holds)

    def _reread_minimum(self, framework: Framework) -> None:
        ledger, own = self._ledger, framework.min_offer
        framework.minimum = ledger.pool.minimum if own is None else ledger.codec.minimum(own)
        for client in framework.clients.values():
            ledger.demand.reread_minimum(client)

    def _repack(self) -> None:
        """A resource name has got a lane, and another may have lost it. Limits, shapes and minimums may name either."""
        ledger = self._ledger
        minimum = ledger.codec.minimum(self._min_offer)
        if minimum != ledger.pool.minimum:
            ledger.pool.minimum = minimum
            ledger.pool.refile_all()
        ledger.demand.repack_shapes()
        ledger.reread_policies()
        for framework in self._frameworks.values():
            self._reread_minimum(framework)
