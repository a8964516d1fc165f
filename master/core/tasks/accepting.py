"""Applies an ACCEPT: settles each task's owner and size, and launches it or says why not."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from evenhand.allocator import Allocation, Booking, TaskRequest
from evenhand.allocator.state.accepting import NOT_ALONE, check_gang_size, check_poolable
from evenhand.allocator.state.filters import check_refuse_seconds
from evenhand.master.core.explain.waits import Waits
from evenhand.master.core.frameworks.owner_limits import OwnerLimits, weight_of_task
from evenhand.master.core.offers.lifecycle import Offers, outstanding, places_of
from evenhand.master.core.rights import forbidden, owner_of_launch
from evenhand.master.core.state import AgentRecord, Cluster, FrameworkRecord, OfferRecord, TaskRecord
from evenhand.master.core.tasks.allocations import Allocations
from evenhand.master.core.tasks.default_sizes import DefaultSizes, lacking_in, needs_defaults
from evenhand.master.core.tasks.gangs import variables_of
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.model import calls
from evenhand.model.access import Principal
from evenhand.model.agent_messages import Launch
from evenhand.model.checks import check_process_text
from evenhand.model.errors import ErrorCode, EvenhandError, invalid, quoted
from evenhand.model.events import LaunchResult, Reply
from evenhand.model.gangs import GANG_VARIABLES, GangMember
from evenhand.model.resources import MAX_PORT, NOTHING, Resources
from evenhand.model.tasks import TaskReason, TaskSpec, TaskState, TaskUpdate, check_variables_free

_MAX_UNACKNOWLEDGED_ENDINGS = 100_000


class _Admitted(NamedTuple):
    owner: Principal
    request: TaskRequest


class _Refusal(NamedTuple):
    state: TaskState
    reason: TaskReason
    error: EvenhandError

    def within(self, index: int) -> "_Refusal":
        return self._replace(error=self.error.within(f"tasks[{index}]"))


class Launcher:
    def __init__(
        self,
        cluster: Cluster,
        offers: Offers,
        allocations: Allocations,
        tasks: Tasks,
        waits: Waits,
        sizes: DefaultSizes,
        limits: OwnerLimits,
    ) -> None:
        self._cluster = cluster
        self._offers = offers
        self._allocations = allocations
        self._tasks = tasks
        self._waits = waits
        self._sizes = sizes
        self._limits = limits

    def accept(self, caller: Principal, framework: FrameworkRecord, call: calls.Accept, reply: Reply) -> None:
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
        if grants[0].gang and call.tasks:
            check_poolable(grants)
            self._launch_gang(caller, framework, call, offers[0], reply)
            return
        admitted = self._admit(caller, call.tasks, grants[0].role, agent, (grant.resources for grant in grants))
        requests = [each.request for each in admitted if isinstance(each, _Admitted)]
        outcomes = iter(cluster.allocator.accept(grants, requests, cluster.now, call.refuse_seconds))
        results = []
        for index, (task, verdict) in enumerate(zip(call.tasks, admitted, strict=True)):
            if isinstance(verdict, _Refusal):
                results.append(self._refuse(framework, task.id, *verdict.within(index)))
            elif isinstance(outcome := self._checked(task, agent, next(outcomes)), _Refusal):
                results.append(self._refuse(framework, task.id, *outcome.within(index)))
            else:
                launch = self._tasks.launch(framework, agent, task, verdict.owner, outcome, _all_of(outcome))
                results.append(_result_of(launch))
        reply.launches = results
        self._offers_spent(framework, call, offers, reply)

    def _launch_gang(
        self, caller: Principal, framework: FrameworkRecord, call: calls.Accept, offer: OfferRecord, reply: Reply
    ) -> None:
        """Launches all the tasks, or none."""
        cluster, tasks, grant, gang_id = self._cluster, call.tasks, offer.grant, self._tasks.next_launch_id
        check_gang_size(grant, len(tasks))
        [demand] = [entry.demand for entry in grant.units if entry.demand]
        places, agents, verdicts = places_of(grant), list[AgentRecord](), list[_Admitted | _Refusal]()
        _check_gang_variables(tasks, variables_of(places, MAX_PORT, [False] * len(tasks))[-1])
        for agent, part in zip(offer.agents, grant.gang, strict=True):
            own = tasks[len(agents) : len(agents) + part.places]
            verdicts += self._admit(caller, own, grant.role, agent, [part.resources])
            agents += [agent] * part.places
        admitted = [each for each in verdicts if isinstance(each, _Admitted)]
        requests = [each.request for each in admitted] if len(admitted) == len(tasks) else []
        outcomes = cluster.allocator.accept([grant], requests, cluster.now, call.refuse_seconds, gang_id)
        checked = list(map(self._checked, tasks, agents, outcomes))
        booked = [each for each in checked if isinstance(each, Allocation)]
        if len(booked) < len(tasks):
            for allocation in booked:
                cluster.allocator.release(allocation, ran_its_course=False)
            reply.launches = self._refuse_gang(framework, tasks, checked or verdicts)
        else:
            ports = booked[0].resources.flattened().ports - tasks[0].resources.ports
            has_gpus = ["gpus" in each.resources.flattened().scalars for each in booked]
            variables, results = variables_of(places, ports.spans[-1][1] if ports else None, has_gpus), []
            for rank, (task, agent, verdict, room) in enumerate(zip(tasks, agents, admitted, booked, strict=True)):
                part_in_gang = (GangMember(gang_id, rank, len(tasks), demand.per_agent, demand.same), variables[rank])
                launch = self._tasks.launch(framework, agent, task, verdict.owner, room, _all_of(room), *part_in_gang)
                results.append(_result_of(launch))
            reply.launches = results
        self._offers_spent(framework, call, [offer], reply)

    def _refuse_gang(
        self, framework: FrameworkRecord, tasks: Sequence[TaskSpec], verdicts: Sequence[object]
    ) -> list[LaunchResult]:
        own = {rank: each for rank, each in enumerate(verdicts) if isinstance(each, _Refusal)}
        own = {rank: each.within(rank) for rank, each in own.items() if each.error is not NOT_ALONE}
        first = min(own)
        error = EvenhandError(ErrorCode.CONFLICT, f"task {tasks[first].id} was refused: {own[first].error.message}")
        others = _Refusal(TaskState.DROPPED, TaskReason.GANG_BROKEN, error)
        return [self._refuse(framework, task.id, *own.get(rank, others)) for rank, task in enumerate(tasks)]

    def _checked(
        self, task: TaskSpec, agent: AgentRecord, outcome: Allocation | EvenhandError
    ) -> Allocation | _Refusal:
        """The allocator's answer, unless the task would not be charged for all that it can use."""
        if isinstance(outcome, EvenhandError):
            return _Refusal(TaskState.ERROR, _reason_for(outcome), outcome)
        if not task.resources and (lacking := lacking_in(outcome.resources, agent.spec)):
            self._cluster.allocator.release(outcome, ran_its_course=False)
            error = invalid("resources", f"is empty, and its entry's shape has no {lacking}")
            return _Refusal(TaskState.ERROR, TaskReason.DOES_NOT_FIT, error)
        return outcome

    def _replace(
        self, caller: Principal, framework: FrameworkRecord, call: calls.Accept, offers: list[OfferRecord], reply: Reply
    ) -> None:
        cluster, task = self._cluster, call.tasks[0]

        def refuse(state: TaskState, reason: TaskReason, error: EvenhandError) -> None:
            reply.launches = [self._refuse(framework, task.id, state, reason, error.within("tasks[0]"))]

        booked = self._allocations.allocation_to_take_over(framework, task.replaces)
        if isinstance(booked, EvenhandError):
            self._offers.decline(offers, 0)
            refuse(TaskState.DROPPED, TaskReason.NOTHING_TO_REPLACE, booked)
            return
        old, grants = framework.tasks[task.replaces], [offer.grant for offer in offers]
        available = [booked.resources, *(grant.resources for grant in grants)]
        [verdict] = self._admit(caller, [task], booked.role, old.agent, available)
        # Without an offer, nothing else shows that the framework may still use the role.
        if booked.role not in framework.spec.roles:
            error = forbidden(f"the framework has left the role {quoted(booked.role)}", "replaces")
            verdict = _Refusal(TaskState.ERROR, TaskReason.FORBIDDEN, error)
        if isinstance(verdict, _Refusal):
            self._offers.decline(offers, 0)
            refuse(*verdict)
            return
        old_ports = old.launch.resources.flattened().ports
        outcome = cluster.allocator.replace(
            booked, old_ports, grants, verdict.request, cluster.now, call.refuse_seconds, old.launch.gpus
        )
        if isinstance(outcome, EvenhandError):
            refuse(*_refusal_to_replace(old, task, outcome))
        else:
            launch = self._tasks.launch(framework, old.agent, task, verdict.owner, booked, outcome)
            reply.launches = [_result_of(launch)]
        if offers:
            self._offers_spent(framework, call, offers, reply)

    def _offers_spent(
        self, framework: FrameworkRecord, call: calls.Accept, offers: list[OfferRecord], reply: Reply
    ) -> None:
        cluster, launched = self._cluster, any(result.error is None for result in reply.launches)
        named = [each for offer in offers for each in offer.grant.entries] + [task.demand_id for task in call.tasks]
        self._offers.accepted(offers, launched=launched)
        if launched:
            self._waits.launched(framework)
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
        request = TaskRequest(
            size,
            task.ports,
            task.demand_id,
            owner=owner.name,
            time_limit_seconds=task.time_limit_seconds,
            endless=task.endless,
        )
        return _Admitted(owner, request)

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
        self._tasks.refuse(framework, update)
        return LaunchResult(task_id, error=error)


def _all_of(allocation: Allocation) -> Booking:
    return Booking(allocation.resources, allocation.gpus)


def _result_of(launch: Launch) -> LaunchResult:
    return LaunchResult(launch.task.id, launch.launch_id, launch.resources.flattened(), None, launch.gpus)


def _refusal_to_replace(old: TaskRecord, task: TaskSpec, error: EvenhandError) -> _Refusal:
    """It is not the new task's fault if the old one's GPU is out of service."""
    reason, broken = _reason_for(error), old.launch.gpus.keys() & old.agent.gpu_outages.keys()
    if reason is not TaskReason.DOES_NOT_FIT or not broken or "gpus" not in task.resources.scalars:
        return _Refusal(TaskState.ERROR, reason, error)
    message = f"launch {quoted(task.replaces)} is on GPU {min(broken)}, which is out of service"
    return _Refusal(TaskState.DROPPED, reason, EvenhandError(ErrorCode.DOES_NOT_FIT, message, "replaces"))


def _reason_for(refusal: EvenhandError) -> TaskReason:
    return TaskReason.TIME_LIMIT if refusal.field == "time_limit_seconds" else TaskReason.DOES_NOT_FIT


def _check_gang_variables(tasks: Sequence[TaskSpec], longest: Mapping[str, str]) -> None:
    # The local rank may be longer in another task.
    added = [*longest, *longest.values(), " " * 8]
    for index, task in enumerate(tasks):
        if task.env or not index:
            check_variables_free(
                f"tasks[{index}].env", dict.fromkeys(GANG_VARIABLES & task.env.keys(), ""), GANG_VARIABLES
            )
            check_process_text(f"tasks[{index}].env", [*added, *task.env, *task.env.values()])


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
