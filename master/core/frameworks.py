"""Frameworks joining, failing over and leaving."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from evenhand.master.core.cluster import Cluster, remember
from evenhand.master.core.offers import Offers
from evenhand.master.core.records import FrameworkLink, FrameworkRecord
from evenhand.master.core.tasks import Tasks
from evenhand.model.agent_messages import Launch
from evenhand.model.calls import Subscribe
from evenhand.model.checks import check_name
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.frameworks import FrameworkSpec
from evenhand.model.roles import check_role


class Frameworks:
    def __init__(self, cluster: Cluster, offers: Offers, tasks: Tasks) -> None:
        self._cluster = cluster
        self._offers = offers
        self._tasks = tasks
        self._subscriptions = 0
        # Why each of the latest removed frameworks went.
        self._removed: OrderedDict[str, str] = OrderedDict()

    def subscribe(self, link: FrameworkLink, call: Subscribe) -> FrameworkRecord:
        cluster, spec = self._cluster, call.framework
        _check_suppressed(spec, call.suppressed_roles)
        if call.instance:
            check_name("instance", call.instance)
        framework = self._find_or_add(call.framework_id, spec)
        if call.reconnecting and framework.instance not in ("", call.instance):
            raise _replaced()
        framework.instance = call.instance
        if old := framework.link:
            self._detach(framework)
            cluster.close(old, _replaced())
        cluster.cancel_wake(self._fail_over_in_vain, framework)
        framework.link, link.framework = link, framework
        self.update(framework, spec, call.suppressed_roles)
        if framework.unacknowledged:
            framework.redelivery_seconds = 0.0
            link.backlog.append(self._tasks.redeliver(link, -math.inf))
        cluster.notes.append(f"framework {spec.name!r} ({framework.id}) subscribed")
        return framework

    def update(self, framework: FrameworkRecord, spec: FrameworkSpec, suppressed: Sequence[str]) -> None:
        _check_suppressed(spec, suppressed)
        roles = set(spec.roles)
        leaving = [offer for offer in framework.offers.values() if offer.grant.role not in roles]
        self._offers.give_up(leaving, "the framework left the role")
        framework.spec = spec
        self._cluster.allocator.update_framework(
            framework.id, spec.roles, suppressed=suppressed, min_offer=spec.min_offer
        )

    def disconnected(self, framework: FrameworkRecord) -> None:
        self._detach(framework)
        self._await_return(framework)
        seconds = framework.spec.failover_seconds
        self._cluster.notes.append(f"framework {framework.spec.name!r} ({framework.id}) has {seconds:g} s to return")

    def failover_deadline(self, framework: FrameworkRecord) -> float | None:
        return self._cluster.timers.get((self._fail_over_in_vain, framework))

    def remove(self, framework: FrameworkRecord, why: str) -> None:
        cluster, link = self._cluster, framework.link
        self._detach(framework)
        if link is not None:
            cluster.close(link, _removed(framework.id, why))
        framework.removed = True
        remember(self._removed, framework.id, why)
        cluster.cancel_wake(self._fail_over_in_vain, framework)
        self._offers.forget_framework(framework)
        self._tasks.abandon(framework)
        cluster.notes.append(f"framework {framework.spec.name!r} ({framework.id}) {why}")

    def owner_of(self, launch: Launch) -> FrameworkRecord:
        """The framework of a task that an agent reports. One that this master has not met gets its time to return."""
        framework = self._cluster.frameworks.get(launch.framework_id)
        if framework is None:
            framework = self._add(launch.framework_id, spec_of_owner(launch))
            framework.removed = framework.id in self._removed
            if not framework.removed:
                self._await_return(framework)
        return framework

    def _find_or_add(self, framework_id: str, spec: FrameworkSpec) -> FrameworkRecord:
        if not framework_id:
            self._subscriptions += 1
            return self._add(f"f-{self._cluster.epoch}-{self._subscriptions}", spec)
        check_name("framework_id", framework_id)
        framework = self._cluster.frameworks.get(framework_id)
        if framework is not None and not framework.removed:
            return framework
        if framework is not None or framework_id in self._removed:
            raise _removed(framework_id, self._removed.get(framework_id, "was removed"))
        if framework_id.startswith(f"f-{self._cluster.epoch}-"):
            raise EvenhandError(ErrorCode.REMOVED, f"there is no framework {quoted(framework_id)}", "framework_id")
        # It may have had this id from the master before a restart.
        return self._add(framework_id, spec)

    def _add(self, framework_id: str, spec: FrameworkSpec) -> FrameworkRecord:
        self._cluster.allocator.add_framework(framework_id, ())
        framework = self._cluster.frameworks[framework_id] = FrameworkRecord(framework_id, spec)
        return framework

    def _detach(self, framework: FrameworkRecord) -> None:
        """Ends the subscription, with its offers, filters and demand. Tasks stay."""
        if link := framework.link:
            link.framework = framework.link = None
            link.backlog.clear()
            self._offers.give_up(framework.offers.values(), "")
            self._cluster.allocator.update_framework(framework.id, ())

    def _await_return(self, framework: FrameworkRecord) -> None:
        self._cluster.wake_at(self._cluster.now + framework.spec.failover_seconds, self._fail_over_in_vain, framework)

    def _fail_over_in_vain(self, framework: FrameworkRecord) -> None:
        self.remove(framework, f"did not return within its failover timeout of {framework.spec.failover_seconds:g} s")


def spec_of_owner(launch: Launch) -> FrameworkSpec:
    check_name("framework_id", launch.framework_id)
    return FrameworkSpec(launch.framework_name, (launch.role,), launch.failover_seconds)


def _check_suppressed(spec: FrameworkSpec, suppressed: Sequence[str]) -> None:
    roles = set(spec.roles)
    for index, role in enumerate(suppressed):
        if role not in roles:
            check_role(f"suppressed_roles[{index}]", role)
            raise invalid(f"suppressed_roles[{index}]", f"{quoted(role)} is not one of the framework's roles")


def _replaced() -> EvenhandError:
    return EvenhandError(ErrorCode.REPLACED, "another stream has subscribed as this framework")


def _removed(framework_id: str, why: str) -> EvenhandError:
    return EvenhandError(ErrorCode.REMOVED, f"framework {framework_id} {why}")
