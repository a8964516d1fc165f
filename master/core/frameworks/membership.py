"""Frameworks joining, failing over and leaving."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from evenhand.master.core.explain.waits import Waits
from evenhand.master.core.frameworks.owner_limits import OwnerLimits
from evenhand.master.core.frameworks.services import Services
from evenhand.master.core.links import FrameworkLink
from evenhand.master.core.offers.lifecycle import Offers
from evenhand.master.core.rights import PUBLISHERS, check_roles, forbidden, require
from evenhand.master.core.shards.rounds import Shards
from evenhand.master.core.state import Cluster, FrameworkRecord
from evenhand.master.core.stored import REMOVED_FRAMEWORK, Removal, StoredFramework
from evenhand.master.core.stored.journal import Steps, StoredChange
from evenhand.master.core.stored.saver import Saver
from evenhand.master.core.stored.tombstones import Tombstones
from evenhand.master.core.tasks.default_sizes import DefaultSizes
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.master.core.tasks.reconciliation import Reconciliation
from evenhand.master.core.timeouts import ReturnTimeouts
from evenhand.model.access import Principal
from evenhand.model.agent_messages import Launch
from evenhand.model.calls import Subscribe
from evenhand.model.checks import check_name
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.frameworks import FrameworkSpec, count_levels
from evenhand.model.roles import check_role

# No framework could return while there was no master, so each gets at least this long from a new one.
_RETURN_SECONDS = 10.0
# A successor cannot take over on a full disk either, so it gets some time once there is room.
_REMOVE_AGAIN_SECONDS = 60.0


class Frameworks:
    """The cluster's frameworks. Of the methods that come in pairs, the first stores and the second applies."""

    def __init__(
        self,
        cluster: Cluster,
        saver: Saver,
        offers: Offers,
        waits: Waits,
        tasks: Tasks,
        reconciliation: Reconciliation,
        shards: Shards,
        sizes: DefaultSizes,
        limits: OwnerLimits,
        removed: Mapping[str, Removal],
    ) -> None:
        self._cluster = cluster
        self._saver = saver
        self._offers = offers
        self._waits = waits
        self._tasks = tasks
        self._reconciliation = reconciliation
        self._shards = shards
        self._sizes = sizes
        self._limits = limits
        self._subscriptions = 0
        self._removed = Tombstones(REMOVED_FRAMEWORK, removed)
        self._timeouts = ReturnTimeouts(cluster, self._failover_timed_out)
        self.services = Services()
        cluster.isolation.listeners.append(self._store_deadlines)
        cluster.tokens.listeners.append(self._token_ended)
        tasks.listeners.append(self._drop)

    def recover(self, stored: Mapping[str, StoredFramework]) -> None:
        for framework_id, row in stored.items():
            framework = FrameworkRecord(framework_id, row.spec, row.owner, row.created_at, stored=row)
            framework.instance, framework.deadline = row.instance, row.deadline
            self._add(framework)
            left = row.spec.failover_seconds if row.deadline is None else row.deadline - self._cluster.now
            self._timeouts.start(framework, max(left, _RETURN_SECONDS))
            if row.deadline is None:
                # Not at once, or a master that dies as it starts would use up the framework's time.
                self._cluster.wake_at(self._cluster.now + _RETURN_SECONDS, self._store_deadline, framework)

    def id_for(self, call: Subscribe) -> str:
        if call.framework_id:
            check_name("framework_id", call.framework_id)
            return call.framework_id
        self._subscriptions += 1
        return f"f-{self._cluster.epoch}-{self._subscriptions}"

    def store_subscription(self, caller: Principal, framework_id: str, call: Subscribe) -> Steps[FrameworkRecord]:
        self._cluster.check_term(call.term)
        _check_spec(caller, call.framework, call.suppressed_roles)
        if call.instance:
            check_name("instance", call.instance)
        if call.framework_id and framework_id not in self._cluster.frameworks:
            # A write is fenced, so a deposed master stops here instead of disowning its successor's framework.
            with contextlib.suppress(EvenhandError):
                yield {}
        if call.framework_id:
            framework = self._find(caller, framework_id)
        else:
            framework = FrameworkRecord(framework_id, call.framework, caller.name, self._cluster.now)
        if call.reconnecting and framework.instance not in ("", call.instance):
            raise _replaced()
        row = StoredFramework(call.framework, caller.name, framework.created_at, call.instance, None)
        with self._claimed(caller, framework, call.framework):
            try:
                yield from self._store(framework, row)
            except EvenhandError:
                # Merely being back is no change, so a full disk does not keep a framework from its tasks.
                if framework.stored is None or row != framework.stored._replace(deadline=None):
                    raise
        return framework

    def subscribe(self, link: FrameworkLink, framework: FrameworkRecord, call: Subscribe) -> None:
        cluster = self._cluster
        if not call.framework_id:
            self._add(framework)
        if old := framework.link:
            self._detach(framework)
            # A subscription from a stream that was given up may come late, and must not end its own scheduler.
            is_same = call.instance and call.instance == framework.instance
            cluster.links.close(
                old, EvenhandError(ErrorCode.UNAVAILABLE, "it subscribed again") if is_same else _replaced()
            )
        self._timeouts.cancel(framework)
        framework.instance, framework.deadline = call.instance, None
        framework.link, link.framework = link, framework
        self.update(framework, call.framework, call.suppressed_roles)
        self._tasks.resume_delivery(link, framework)
        self._saver.save_soon(framework)
        cluster.record("framework.subscribed", f"{framework} subscribed", framework, actor=framework.owner)
        if link.closed:
            self.disconnected(framework)

    def store_update(
        self, caller: Principal, framework: FrameworkRecord, spec: FrameworkSpec, suppressed: Sequence[str]
    ) -> Steps[None]:
        _check_spec(caller, spec, suppressed)
        if spec != framework.spec:
            with self._claimed(caller, framework, spec):
                yield from self._store(framework, framework.to_store()._replace(spec=spec))

    def update(self, framework: FrameworkRecord, spec: FrameworkSpec, suppressed: Sequence[str]) -> None:
        self._count(framework, -1)
        is_renamed, framework.spec = spec.name != framework.spec.name, spec
        self._count(framework, 1)
        self.services.note(framework)
        if framework.link is not None:
            roles = set(spec.roles)
            leaving = [offer for offer in framework.offers.values() if offer.grant.role not in roles]
            self._offers.give_up(leaving, "the framework left the role")
            allocator = self._cluster.allocator
            allocator.update_framework(framework.id, spec.roles, suppressed=suppressed, min_offer=spec.min_offer)
            self._sizes.keep_roles(framework, roles)
            self._limits.keep_roles(framework, roles)
            self._shards.framework_changed(framework, is_renamed=is_renamed)

    def store_removal(self, framework: FrameworkRecord, why: str) -> Steps[None]:
        if framework.removed:
            raise self._gone(framework.id)
        removal = Removal(self._cluster.now, why)
        yield {framework.key: None} | self._removed.records(framework.id, removal)
        self._removed.add(framework.id, removal)

    def remove(self, framework: FrameworkRecord, actor: str = "") -> None:
        cluster, link = self._cluster, framework.link
        self._detach(framework)
        if link is not None:
            cluster.links.close(link, self._gone(framework.id))
        self._count(framework, -1)
        framework.removed = True
        self.services.note(framework)
        self._timeouts.cancel(framework)
        self._offers.forget_framework(framework)
        self._waits.forget_framework(framework)
        self._tasks.abandon(framework)
        cluster.record("framework.removed", f"{framework} {self._why_gone(framework.id)}", framework, actor=actor)

    def disconnected(self, framework: FrameworkRecord) -> None:
        seconds = framework.spec.failover_seconds
        framework.was_lost = True
        self._detach(framework)
        self._await_return(framework, seconds)
        self._cluster.record("framework.disconnected", f"{framework} has {seconds:g} s to return", framework)

    def failover_deadline(self, framework: FrameworkRecord) -> float | None:
        return self._timeouts.deadline(framework)

    def owner_of(self, launch: Launch) -> FrameworkRecord:
        """The framework of a task that an agent reports. One that a restored backup lacks gets its time to return."""
        framework = self._cluster.frameworks.get(launch.framework_id)
        if framework is None:
            framework = FrameworkRecord(launch.framework_id, spec_of_owner(launch), launch.framework_owner, 0.0)
            framework.removed = framework.id in self._removed
            self._add(framework)
            if not framework.removed:
                self._await_return(framework, max(framework.spec.failover_seconds, _RETURN_SECONDS))
        return framework

    @contextlib.contextmanager
    def _claimed(self, caller: Principal, framework: FrameworkRecord, spec: FrameworkSpec) -> Iterator[None]:
        """Keeps what the new description needs while that is being stored."""
        is_new = framework.id not in self._cluster.frameworks
        levels = count_levels(spec.roles) - (0 if is_new else count_levels(framework.spec.roles))
        with (
            self._limits.frameworks.reserved(caller, is_new),
            self._limits.role_levels.reserved(caller, levels),
            self.services.claimed(framework, spec.endpoint),
        ):
            yield

    def _find(self, caller: Principal, framework_id: str) -> FrameworkRecord:
        cluster = self._cluster
        framework = cluster.frameworks.get(framework_id)
        if framework_id in self._removed or (framework is not None and framework.removed):
            raise self._gone(framework_id)
        is_older = framework_id.startswith("f-") and not framework_id.startswith(f"f-{cluster.epoch}-")
        if framework is None and is_older and cluster.now < cluster.unknown_peers_expected_until:
            message = f"framework {quoted(framework_id)} is not known, but an agent may yet report it: try again"
            raise EvenhandError(ErrorCode.UNAVAILABLE, message, "framework_id")
        if framework is None:
            raise EvenhandError(ErrorCode.REMOVED, f"there is no framework {quoted(framework_id)}", "framework_id")
        if framework.owner != caller.name:
            raise forbidden(f"framework {framework_id} belongs to {quoted(framework.owner)}", "framework_id")
        return framework

    def _store(self, framework: FrameworkRecord, row: StoredFramework) -> Steps[None]:
        if row != framework.stored:
            yield from self._saver.save(framework, row)

    def _add(self, framework: FrameworkRecord) -> None:
        self._cluster.allocator.add_framework(framework.id, (), owner=framework.owner)
        self._cluster.frameworks[framework.id] = framework
        self._count(framework, 1)
        self.services.note(framework)

    def _drop(self, framework: FrameworkRecord) -> None:
        """Forgets a removed framework that has no tasks left."""
        if self._cluster.frameworks.pop(framework.id, None):
            self._cluster.allocator.remove_framework(framework.id)

    def _count(self, framework: FrameworkRecord, sign: int) -> None:
        if not framework.removed:
            self._limits.frameworks.add(framework.owner, sign)
            self._limits.role_levels.add(framework.owner, sign * count_levels(framework.spec.roles))

    def _detach(self, framework: FrameworkRecord) -> None:
        """Ends the subscription, with its offers, filters and demand. Tasks stay."""
        if link := framework.link:
            link.framework = framework.link = None
            self._cluster.links.drop_backlog(link)
            self._waits.forget_demand(framework)
            self._shards.forget_subscription(framework)
            self._reconciliation.forget(link)
            self._offers.give_up(framework.offers.values(), "")
            self._cluster.allocator.update_framework(framework.id, ())
            self._sizes.keep_roles(framework, ())
            self._limits.keep_roles(framework, ())

    def _await_return(self, framework: FrameworkRecord, seconds: float) -> None:
        self._timeouts.start(framework, seconds)
        self._store_deadline(framework)

    def _store_deadline(self, framework: FrameworkRecord) -> None:
        if (deadline := self.failover_deadline(framework)) is not None:
            # With none, the next master gives the framework all its time.
            framework.deadline = deadline if self._cluster.isolation.since is None else None
            self._saver.save_soon(framework)

    def _store_deadlines(self, isolated_since: float) -> None:
        """Stores the deadlines of those that this master has lost. The others keep what an earlier one stored."""
        for framework in self._cluster.frameworks.values():
            if framework.was_lost:
                self._store_deadline(framework)

    def _failover_timed_out(self, framework: FrameworkRecord) -> None:
        self._cluster.journal.run(StoredChange(framework.key, self._remove_if_still_away(framework)))

    def _remove_if_still_away(self, framework: FrameworkRecord) -> Steps[None]:
        if framework.link is not None or self.failover_deadline(framework) is not None:
            return
        why = f"did not return within its failover timeout of {framework.spec.failover_seconds:g} s"
        yield from self._remove_now_or_later(framework, why)

    def _token_ended(self, name: str) -> None:
        for framework in list(self._cluster.frameworks.values()):
            if framework.owner == name and framework.spec.ends_with_token:
                removal = self._remove_now_or_later(framework, "ended with its token")
                self._cluster.journal.run(StoredChange(framework.key, removal))

    def _remove_now_or_later(self, framework: FrameworkRecord, why: str) -> Steps[None]:
        if framework.removed:
            return
        try:
            yield from self.store_removal(framework, why)
        except EvenhandError:
            self._timeouts.start(framework, _REMOVE_AGAIN_SECONDS)
        else:
            self.remove(framework)

    def _gone(self, framework_id: str) -> EvenhandError:
        return EvenhandError(ErrorCode.REMOVED, f"framework {framework_id} {self._why_gone(framework_id)}")

    def _why_gone(self, framework_id: str) -> str:
        removal = self._removed.get(framework_id)
        return "was removed" if removal is None else removal.why


def spec_of_owner(launch: Launch) -> FrameworkSpec:
    check_name("framework_id", launch.framework_id)
    return FrameworkSpec(launch.framework_name, (launch.role,), launch.failover_seconds)


def _check_spec(caller: Principal, spec: FrameworkSpec, suppressed: Sequence[str]) -> None:
    check_roles(caller, spec.roles)
    if spec.endpoint is not None:
        require(caller, PUBLISHERS, "publishing an endpoint")
    roles = set(spec.roles)
    for index, role in enumerate(suppressed):
        if role not in roles:
            check_role(f"suppressed_roles[{index}]", role)
            raise invalid(f"suppressed_roles[{index}]", f"{quoted(role)} is not one of the framework's roles")


def _replaced() -> EvenhandError:
    return EvenhandError(ErrorCode.REPLACED, "another stream has subscribed as this framework")
