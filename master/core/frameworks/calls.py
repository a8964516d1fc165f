"""Applies one framework's calls, each with exactly one reply."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from evenhand.allocator import TaskRequest
from evenhand.allocator.filters import DEFAULT_REFUSE_SECONDS, check_refuse_seconds
from evenhand.master.core.agents.drains import Drains
from evenhand.master.core.explain.waits import ReasonWatch
from evenhand.master.core.explain.wording import wish
from evenhand.master.core.frameworks.membership import Frameworks
from evenhand.master.core.frameworks.owner_limits import OwnerLimits, weight_of_task
from evenhand.master.core.offers.lifecycle import Offers, outstanding
from evenhand.master.core.records import AgentRecord, FrameworkLink, FrameworkRecord, OfferRecord
from evenhand.master.core.rights import forbidden, owner_of_launch
from evenhand.master.core.state import Cluster
from evenhand.master.core.stored import FRAMEWORK
from evenhand.master.core.stored.journal import Steps, StoredChange
from evenhand.master.core.tasks.allocations import Rooms
from evenhand.master.core.tasks.default_sizes import Sizes, lacking_in, needs_defaults
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.master.core.tasks.reconciliation import Reconciliation, find
from evenhand.master.core.tokens import CALLS_PER_ITEM, HEAVY_CALL
from evenhand.model import calls
from evenhand.model.access import Principal
from evenhand.model.checks import MAX_NAME_LENGTH, check_name, check_seconds
from evenhand.model.demand import Demand
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.events import LaunchResult, Reply
from evenhand.model.frameworks import count_levels
from evenhand.model.phrases import counted
from evenhand.model.resources import NOTHING, Resources
from evenhand.model.tasks import TaskReason, TaskSpec, TaskState, TaskUpdate, check_variables_free

_MAX_RECONCILIATIONS = 16
_MAX_UNACKNOWLEDGED_ENDINGS = 100_000

_StoredCall = calls.Subscribe | calls.UpdateFramework | calls.Teardown


class _Admitted(NamedTuple):
    owner: Principal
    request: TaskRequest


class _Refusal(NamedTuple):
    state: TaskState
    reason: TaskReason
    error: EvenhandError

    def within(self, index: int) -> "_Refusal":
        return self._replace(error=self.error.within(f"tasks[{index}]"))


class SchedulerCalls:
    def __init__(
        self,
        cluster: Cluster,
        offers: Offers,
        rooms: Rooms,
        tasks: Tasks,
        frameworks: Frameworks,
        drains: Drains,
        reconciliation: Reconciliation,
        watch: ReasonWatch,
        sizes: Sizes,
        limits: OwnerLimits,
    ) -> None:
        self._cluster = cluster
        self._offers = offers
        self._rooms = rooms
        self._tasks = tasks
        self._frameworks = frameworks
        self._drains = drains
        self._watch = watch
        self._sizes = sizes
        self._limits = limits
        self._reconciliation = reconciliation

    def apply(self, link: FrameworkLink, call_id: int, call: calls.Call) -> None:
        if link.closed:
            return
        reply = Reply(call_id)
        if isinstance(call, _StoredCall):
            self._start_stored(link, call, reply)
            return
        # The reply takes its place first, so that it precedes whatever the call causes.
        self._cluster.tell_framework(link, reply)
        try:
            self._apply(link, _subscribed(link), call, reply)
        except EvenhandError as error:
            reply.error = error.with_traceback(None)

    def _start_stored(self, link: FrameworkLink, call: _StoredCall, reply: Reply) -> None:
        def refuse(error: EvenhandError | None) -> None:
            if error is not None:
                self._cluster.tell_framework(link, Reply(reply.call_id, error.with_traceback(None)))

        try:
            levels = 1 if isinstance(call, calls.Teardown) else count_levels(call.framework.roles)
            link.holder.admit(self._cluster.now, HEAVY_CALL + CALLS_PER_ITEM * (levels - 1))
            if not isinstance(call, calls.Subscribe):
                framework_id = _subscribed(link).id
            elif link.framework is None:
                framework_id = self._frameworks.id_for(call)
            else:
                raise EvenhandError(ErrorCode.CONFLICT, "this stream has subscribed already; use UPDATE_FRAMEWORK")
        except EvenhandError as error:
            refuse(error)
        else:
            change = StoredChange(FRAMEWORK + framework_id, self._store_and_apply(link, framework_id, call, reply))
            self._cluster.run_for(link, change, refuse)

    def _store_and_apply(self, link: FrameworkLink, framework_id: str, call: _StoredCall, reply: Reply) -> Steps[None]:
        frameworks, caller, tell = self._frameworks, link.holder.principal, self._cluster.tell_framework
        if link.closed:
            return
        if isinstance(call, calls.Subscribe):
            framework = yield from frameworks.store_subscription(caller, framework_id, call)
            reply.framework_id, reply.term = framework_id, self._cluster.term
            tell(link, reply)
            frameworks.subscribe(link, framework, call)
            self._drains.repeat_notices(framework)
            return
        framework = _subscribed(link)
        if isinstance(call, calls.UpdateFramework):
            yield from frameworks.store_update(caller, framework, call.framework, call.suppressed_roles)
            tell(link, reply)
            before = framework.spec
            frameworks.update(framework, call.framework, call.suppressed_roles)
            if before != framework.spec:
                self._cluster.record("framework.updated", f"{framework} changed its description", framework)
        else:
            yield from frameworks.store_removal(framework, "tore itself down")
            tell(link, reply)
            frameworks.remove(framework, caller.name)

    def _apply(self, link: FrameworkLink, framework: FrameworkRecord, call: calls.Call, reply: Reply) -> None:
        allocator = self._cluster.allocator
        match call:
            case calls.Accept():
                self._accept(link.holder.principal, framework, call, reply)
            case calls.Decline():
                self._decline(framework, call)
            case calls.Acknowledge():
                self._tasks.acknowledge(framework, call.updates)
            case calls.RequestResources():
                self._request(link, framework, call, reply)
            case calls.Suppress():
                allocator.suppress(framework.id, call.roles)
            case calls.Unsuppress():
                allocator.unsuppress(framework.id, call.roles)
            case calls.ClearFilters():
                allocator.clear_filters(framework.id, call.roles)
            case calls.Revive():
                allocator.revive(framework.id, call.roles)
            case calls.Kill():
                self._kill(framework, call)
            case calls.Reconcile():
                self._reconcile(link, framework, call, reply)

    def _request(
        self, link: FrameworkLink, framework: FrameworkRecord, call: calls.RequestResources, reply: Reply
    ) -> None:
        cluster, role = self._cluster, call.role or _only_role(framework)
        if len(call.entries) > 1:
            link.holder.admit(cluster.now, CALLS_PER_ITEM * (len(call.entries) - 1))
        with self._limits.requesting(link.holder.principal, framework, role, call.entries):
            reply.demand = self._sizes.request(framework, role, call.entries)
        if not any(cluster.allocator.open_requests(framework.id)):
            framework.asked_at = None
        elif framework.asked_at is None:
            framework.asked_at = cluster.now
        self._watch.watch(framework)
        cluster.record("request.made", f"{framework} asks for {_wishes(call.entries)}", framework, role=role)

    def _decline(self, framework: FrameworkRecord, call: calls.Decline) -> None:
        check_refuse_seconds(call.refuse_seconds)
        refuse_seconds = DEFAULT_REFUSE_SECONDS if call.refuse_seconds is None else call.refuse_seconds
        self._offers.decline(dict.fromkeys(outstanding(framework, call.offer_ids)), refuse_seconds)
        if call.reason:
            framework.declined = call.reason[:MAX_NAME_LENGTH]
            self._cluster.record("offer.declined", f"{framework} declined: {framework.declined!r}", framework)

    def _accept(self, caller: Principal, framework: FrameworkRecord, call: calls.Accept, reply: Reply) -> None:
        cluster = self._cluster
        offers = outstanding(framework, call.offer_ids)
        _check_accept(self._tasks, framework, call)
        self._limits.tasks.check(caller, sum(map(weight_of_task, call.tasks)))
        if len(offers) < len(call.offer_ids):
            self._drop_tasks(framework, call, offers, reply)
            return
        if call.tasks and call.tasks[0].replaces:
            self._replace(caller, framework, call, offers, reply)
            return
        grants, agent = [offer.grant for offer in offers], offers[0].agent
        admitted = self._admit(caller, call.tasks, grants[0].role, agent, (grant.resources for grant in grants))
        requests = [each.request for each in admitted if isinstance(each, _Admitted)]
        outcomes = iter(cluster.allocator.accept(grants, requests, cluster.now, call.refuse_seconds))
        results = []
        for index, (task, verdict) in enumerate(zip(call.tasks, admitted, strict=True)):
            if isinstance(verdict, _Refusal):
                results.append(self._refuse(framework, task.id, *verdict.within(index)))
            elif isinstance(outcome := next(outcomes), EvenhandError):
                error = outcome.within(f"tasks[{index}]")
                results.append(self._refuse(framework, task.id, TaskState.ERROR, TaskReason.DOES_NOT_FIT, error))
            elif not task.resources and (lacking := lacking_in(outcome.resources, agent.spec)):
                cluster.allocator.release(outcome)
                error = invalid(f"tasks[{index}].resources", f"is empty, and its entry's shape has no {lacking}")
                results.append(self._refuse(framework, task.id, TaskState.ERROR, TaskReason.DOES_NOT_FIT, error))
            else:
                launch = self._tasks.launch(framework, agent, task, verdict.owner, outcome, outcome.resources)
                results.append(LaunchResult(task.id, launch.launch_id, launch.resources.flattened()))
        reply.launches = results
        self._offers_spent(framework, call, offers, reply)

    def _replace(
        self, caller: Principal, framework: FrameworkRecord, call: calls.Accept, offers: list[OfferRecord], reply: Reply
    ) -> None:
        cluster, task = self._cluster, call.tasks[0]

        def refuse(state: TaskState, reason: TaskReason, error: EvenhandError) -> None:
            reply.launches = [self._refuse(framework, task.id, state, reason, error.within("tasks[0]"))]

        room = self._rooms.allocation_to_take_over(framework, task.replaces)
        if isinstance(room, EvenhandError):
            self._offers.decline(offers, 0)
            refuse(TaskState.DROPPED, TaskReason.NOTHING_TO_REPLACE, room)
            return
        old, grants = framework.tasks[task.replaces], [offer.grant for offer in offers]
        available = [room.resources, *(grant.resources for grant in grants)]
        [verdict] = self._admit(caller, [task], room.role, old.agent, available)
        # Without an offer, nothing else shows that the framework may still use the role.
        if room.role not in framework.spec.roles:
            error = forbidden(f"the framework has left the role {quoted(room.role)}", "replaces")
            verdict = _Refusal(TaskState.ERROR, TaskReason.FORBIDDEN, error)
        if isinstance(verdict, _Refusal):
            self._offers.decline(offers, 0)
            refuse(*verdict)
            return
        old_ports = old.launch.resources.flattened().ports
        outcome = cluster.allocator.replace(room, old_ports, grants, verdict.request, cluster.now, call.refuse_seconds)
        if isinstance(outcome, EvenhandError):
            refuse(TaskState.ERROR, TaskReason.DOES_NOT_FIT, outcome)
        else:
            launch = self._tasks.launch(framework, old.agent, task, verdict.owner, room, outcome)
            reply.launches = [LaunchResult(task.id, launch.launch_id, outcome.flattened())]
        if offers:
            self._offers_spent(framework, call, offers, reply)

    def _offers_spent(
        self, framework: FrameworkRecord, call: calls.Accept, offers: list[OfferRecord], reply: Reply
    ) -> None:
        cluster, launched = self._cluster, any(result.error is None for result in reply.launches)
        named = [each for offer in offers for each in offer.grant.entries] + [task.demand_id for task in call.tasks]
        cluster.stats.offers["accepted"] += len(offers)
        framework.declined = "" if launched else framework.declined
        for offer in offers:
            self._offers.answered(offer, launched=launched)
        reply.demand = cluster.allocator.demand_status(framework.id, offers[0].grant.role, dict.fromkeys(named))

    def _admit(
        self, caller: Principal, tasks: Sequence[TaskSpec], role: str, agent: AgentRecord, pooled: Iterable[Resources]
    ) -> list[_Admitted | _Refusal]:
        """Settles whose each task is, and how large."""
        sizes: Sequence[Resources | EvenhandError] = [task.resources for task in tasks]
        if any(needs_defaults(task.resources) for task in tasks):
            asked, available = [task.resources for task in tasks], sum(pooled, NOTHING)
            sizes = self._sizes.of_tasks(asked, role, agent.spec, available, replacing=bool(tasks[0].replaces))
        return [self._admit_one(caller, task, size, role) for task, size in zip(tasks, sizes, strict=True)]

    def _admit_one(
        self, caller: Principal, task: TaskSpec, size: Resources | EvenhandError, role: str
    ) -> _Admitted | _Refusal:
        try:
            owner = owner_of_launch(self._cluster.tokens, caller, task.owner, role)
            check_variables_free("env", task.env)
        except EvenhandError as error:
            reason = TaskReason.FORBIDDEN if error.code is ErrorCode.FORBIDDEN else TaskReason.START_FAILED
            return _Refusal(TaskState.ERROR, reason, error.with_traceback(None))
        if isinstance(size, EvenhandError):
            return _Refusal(TaskState.DROPPED, TaskReason.DOES_NOT_FIT, size)
        return _Admitted(owner, TaskRequest(size, task.ports, task.demand_id))

    def _drop_tasks(
        self, framework: FrameworkRecord, call: calls.Accept, offers: list[OfferRecord], reply: Reply
    ) -> None:
        index, gone = next(pair for pair in enumerate(call.offer_ids) if pair[1] not in framework.offers)
        message = f"offer {gone} was rescinded, has expired, was already answered or is not this framework's"
        error = EvenhandError(ErrorCode.OFFER_GONE, message, f"offer_ids[{index}]")
        self._offers.decline(offers, 0)
        reply.launches = [
            self._refuse(framework, task.id, TaskState.DROPPED, TaskReason.OFFER_GONE, error) for task in call.tasks
        ]

    def _refuse(
        self, framework: FrameworkRecord, task_id: str, state: TaskState, reason: TaskReason, error: EvenhandError
    ) -> LaunchResult:
        update = TaskUpdate(task_id, state, time=self._cluster.now, reason=reason, message=error.message)
        self._cluster.tell_framework(framework.link, update)
        self._cluster.stats.ended_tasks[state] += 1
        message, details = (
            f"task {task_id!r} was refused: {error.message}",
            {"reason": reason.value, "owner": framework.owner},
        )
        self._cluster.record(f"task.{state.value}", message, framework, details, task_id=task_id)
        return LaunchResult(task_id, error=error)

    def _kill(self, framework: FrameworkRecord, call: calls.Kill) -> None:
        check_name("task_id", call.task_id)
        if call.grace_seconds is not None:
            check_seconds("grace_seconds", call.grace_seconds)
        if call.launch_id:
            check_name("launch_id", call.launch_id)
        task = find(framework, call.task_id, call.launch_id)
        if task is None or task.latest.state.is_terminal:
            self._reconciliation.answer(framework, call.task_id, call.launch_id)
        else:
            self._tasks.kill(task, TaskReason.KILLED_BY_FRAMEWORK, call.grace_seconds)

    def _reconcile(self, link: FrameworkLink, framework: FrameworkRecord, call: calls.Reconcile, reply: Reply) -> None:
        for index, task_id in enumerate(call.task_ids):
            check_name(f"task_ids[{index}]", task_id)
        for index, expected in enumerate(call.expected):
            check_name(f"expected[{index}].task_id", expected.task_id)
            check_name(f"expected[{index}].agent_id", expected.agent_id)
            if expected.launch_id:
                check_name(f"expected[{index}].launch_id", expected.launch_id)
        if len(link.backlog) >= _MAX_RECONCILIATIONS:
            raise EvenhandError(ErrorCode.OVERLOADED, f"{_MAX_RECONCILIATIONS} reconciliations are under way already")
        link.backlog.append(self._reconciliation.reconcile(link, framework, reply.call_id, call))


def _subscribed(link: FrameworkLink) -> FrameworkRecord:
    if link.framework is None:
        raise EvenhandError(ErrorCode.NOT_SUBSCRIBED, "the first call must be SUBSCRIBE")
    return link.framework


def _wishes(entries: Sequence[Demand]) -> str:
    if len(entries) != 1:
        return counted(len(entries), "kind") + " of task" if entries else "nothing"
    count = entries[0].count
    return wish(entries[0]) if count is None else f"{counted(count, 'task')} of {wish(entries[0])}"


def _only_role(framework: FrameworkRecord) -> str:
    if len(framework.spec.roles) > 1:
        raise invalid("role", "must be given, since the framework has several")
    return framework.spec.roles[0]


def _check_accept(tasks: Tasks, framework: FrameworkRecord, call: calls.Accept) -> None:
    check_refuse_seconds(call.refuse_seconds)
    is_replacing = bool(call.tasks and call.tasks[0].replaces)
    if not (call.offer_ids or is_replacing) or len(set(call.offer_ids)) < len(call.offer_ids):
        raise invalid("offer_ids", "must list at least one offer, and none twice")
    ids = set()
    for index, task in enumerate(call.tasks):
        if task.id in ids or (task.id in framework.tasks_by_id and tasks.holds_its_id(framework.tasks_by_id[task.id])):
            message = f"{quoted(task.id)} is in use by a task that is live or whose last update is not acknowledged"
            raise EvenhandError(ErrorCode.CONFLICT, message, f"tasks[{index}].id")
        if task.replaces and len(call.tasks) > 1:
            raise invalid(f"tasks[{index}].replaces", "a task that replaces another needs an ACCEPT of its own")
        ids.add(task.id)
    if len(framework.tasks) - framework.live_tasks >= _MAX_UNACKNOWLEDGED_ENDINGS:
        message = f"{_MAX_UNACKNOWLEDGED_ENDINGS} ended tasks have not been acknowledged; do that first"
        raise EvenhandError(ErrorCode.OVERLOADED, message)
