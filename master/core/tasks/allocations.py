"""Which launches share each of the allocator's allocations. What is booked is recorded there, and not here.

A launch has an allocation to itself until another replaces it. The two then share it, since they never run at once,
and it is as large as the larger of them in each resource and on each GPU.
A task that has ended may keep its allocation for a while.
A stray is a launch that an agent runs although the master had written it off; it is booked to nobody until it ends.
"""

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from evenhand.allocator import Allocation
from evenhand.master.core.offers.backoff import AgentBackoff
from evenhand.master.core.shards.rounds import Shards
from evenhand.master.core.state import AgentRecord, Cluster, FrameworkRecord, TaskRecord
from evenhand.model.agent_messages import Launch
from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.model.gpus import GpuParts
from evenhand.model.resources import NOTHING, Resources, without_gpus
from evenhand.model.tasks import TaskState

# The allocator's name for the owner of strays; no framework's id can be empty.
_NOBODY = ""
# An agent ends all but two at once, so only a flood gets here, and each change to a group looks at every launch.
_MAX_LAUNCHES = 16
# A replacement with less of the time limit left would hardly start.
_LEAST_SECONDS_LEFT = 1.0

# Launches, each with the devices that it is really on.
Moves = Sequence[tuple[Launch, GpuParts]]


@dataclass(slots=True, eq=False, repr=False)
class LaunchGroup:
    """The launches that share one allocation."""

    launches: tuple[Launch, ...]
    # None while its agent is unreachable.
    allocation: Allocation | None
    # When the first of them started. A replacement does not make them young again, or it could dodge eviction so.
    started_at: float
    # When the first time limit among them runs out. A replacement gets no more time either.
    deadline: float = math.inf
    # Set if its only launch has ended.
    kept_for: TaskRecord | None = None
    # Kept on an agent's word alone. An earlier master may have freed it, and let the role use its limit elsewhere.
    inherited: bool = False
    evicting: bool = False


class Allocations:
    def __init__(self, cluster: Cluster, backoff: AgentBackoff, shards: Shards) -> None:
        self._cluster = cluster
        self._backoff = backoff
        self._shards = shards
        # By agent, and then by `Launch.group_id`.
        self._groups: dict[AgentRecord, dict[str, LaunchGroup]] = {}
        # By agent, and then by launch id.
        self.strays: dict[AgentRecord, dict[str, Launch]] = {}
        cluster.allocator.add_framework(_NOBODY, ())

    def groups_on(self, agent: AgentRecord) -> Collection[LaunchGroup]:
        return self._groups.get(agent, {}).values()

    def group_of(self, agent: AgentRecord, launch: Launch) -> LaunchGroup | None:
        group = self._groups.get(agent, {}).get(launch.group_id)
        # By identity, since a stray has the id of the launch that was written off.
        for each in group.launches if group else ():
            if each is launch:
                return group
        return None

    def live_tasks_of(self, agent: AgentRecord, allocation: Allocation) -> list[TaskRecord]:
        """The tasks that must end for the allocation to be free."""
        group = self._group_with(agent, allocation)
        launches = () if group is None or group.kept_for else group.launches
        return [agent.tasks[each.launch_id] for each in launches if each.framework_id != _NOBODY]

    def add(self, agent: AgentRecord, launch: Launch, started_at: float, allocation: Allocation | None = None) -> None:
        """Books a live launch. Without `allocation` it is running already, and the agent is known to have space."""
        if self._shards.watches_load:
            self._shards.load_changed()
        groups = self._groups.setdefault(agent, {})
        group = groups.get(group_id := launch.group_id)
        deadline = _deadline_of(launch, started_at)
        if group is None:
            group = groups[group_id] = LaunchGroup((launch,), allocation, started_at, deadline)
            if allocation is not None:
                return
        else:
            group.launches = (launch,) if group.kept_for else (*group.launches, launch)
            group.started_at, group.deadline = min(group.started_at, started_at), min(group.deadline, deadline)
            if group.kept_for:
                self._stop_keeping(group)
        self._fit(agent, group)

    def remove(self, agent: AgentRecord, launch: Launch, *, ran_its_course: bool = False) -> bool:
        """Frees what no other launch of its group needs. False if the launch was in no group."""
        group = self.group_of(agent, launch)
        if group is None:
            return False
        if self._shards.watches_load:
            self._shards.load_changed()
        if len(group.launches) == 1:
            had_finished = group.kept_for is not None and group.kept_for.latest.state is TaskState.FINISHED
            self._release(agent, group, ran_its_course=ran_its_course or had_finished)
        else:
            group.launches = tuple(each for each in group.launches if each is not launch)
            self._fit(agent, group)
        self._backoff.resources_returned(agent)
        return True

    def keep(self, task: TaskRecord, seconds: float) -> None:
        """Keeps the allocation of a task that has ended. One that it still shares goes on without it."""
        agent, launch = task.agent, task.launch
        deadline = _deadline_of(launch, task.launched_at)
        inherited = LaunchGroup((launch,), None, task.launched_at, deadline, inherited=True)
        group = self._groups.setdefault(agent, {}).setdefault(launch.group_id, inherited)
        if group.kept_for and group.kept_for.latest.time < task.latest.time:
            # An agent may report the endings of a task and of its replacement in either order.
            group.launches = (launch,)
        if len(group.launches) > 1 or group.launches[0] is not launch or group.evicting:
            self.remove(agent, launch)
            return
        group.kept_for = task
        self._cluster.wake_at(self._cluster.now + seconds, self._expire, group)
        self._fit(agent, group)

    def evict(self, agent: AgentRecord, allocation: Allocation) -> list[TaskRecord]:
        """Marks the allocation as evicting, and gives the tasks to kill. One that is only kept is freed at once."""
        group = self._group_with(agent, allocation)
        if group is None:
            return []
        if group.kept_for:
            self.remove(agent, group.kept_for.launch)
            return []
        group.evicting = True
        return self.live_tasks_of(agent, allocation)

    def allocation_to_take_over(self, framework: FrameworkRecord, launch_id: str) -> Allocation | EvenhandError:
        """The allocation of a launch that is to be replaced, or why it cannot be now."""
        cluster, task = self._cluster, framework.tasks.get(launch_id)
        group = None if task is None else self.group_of(task.agent, task.launch)
        if task is None and cluster.awaited:
            code, why = ErrorCode.UNAVAILABLE, "may be on an agent that the master has yet to hear from"
        elif task is None or group is None:
            code, why = ErrorCode.NOT_FOUND, "holds no room"
        elif task.launch.gang:
            code, why = ErrorCode.CONFLICT, "is in a gang, whose tasks start only together"
        elif task.agent.link is None or task.agent.removed or group.allocation is None:
            code, why = ErrorCode.UNAVAILABLE, "is on an agent that is away"
        elif task.agent.is_stopping:
            code, why = ErrorCode.CONFLICT, "is on an agent that is stopping"
        elif task.agent.problem:
            code, why = ErrorCode.CONFLICT, f"is on an agent that cannot start tasks: {task.agent.problem}"
        elif task.agent.drain_deadline is not None:
            code, why = ErrorCode.CONFLICT, "is on an agent that is draining"
        elif group.evicting:
            code, why = ErrorCode.CONFLICT, "is being evicted"
        elif group.allocation.deadline < cluster.now + _LEAST_SECONDS_LEFT:
            code, why = ErrorCode.CONFLICT, "has reached its time limit"
        elif len(group.launches) >= _MAX_LAUNCHES:
            code = ErrorCode.UNAVAILABLE
            why = f"is the last of {_MAX_LAUNCHES} launches in one room: wait for the agent"
        elif not _is_latest(task, group):
            code, why = ErrorCode.CONFLICT, "is already being replaced"
        elif task.kill is not None or task.latest.state is TaskState.KILLING:
            code, why = ErrorCode.CONFLICT, "is being killed"
        elif group.inherited and cluster.allocator.may_be_over_limit(group.allocation):
            code, why = ErrorCode.UNAVAILABLE, "is in a role under a limit, and some agents have yet to report"
        elif group.inherited and cluster.allocator.is_over_limit(group.allocation):
            self.remove(task.agent, task.launch)
            code, why = ErrorCode.NOT_FOUND, "ended under an earlier master, and its role's limit leaves it no room"
        else:
            return group.allocation
        return EvenhandError(code, f"launch {quoted(launch_id)} {why}", "replaces")

    def agent_added(self, agent: AgentRecord, moves: Moves) -> None:
        """Books all that runs on an agent which the allocator has just been given."""
        for launch, gpus in moves:
            launch.gpus = gpus
        for group in sorted(self.groups_on(agent), key=lambda group: group.kept_for is not None):
            self._fit(agent, group)

    def agent_removed(self, agent: AgentRecord) -> None:
        """Forgets the allocations that the allocator has just dropped with the agent."""
        for group in self.groups_on(agent):
            group.allocation = None
        self.remove_strays(agent)

    def add_stray(self, agent: AgentRecord, launch: Launch, role: str) -> None:
        stray = dataclasses.replace(launch, framework_id=_NOBODY, role=role, preemptible=False, gang=None)
        self.strays.setdefault(agent, {})[launch.launch_id] = stray
        self.add(agent, stray, self._cluster.now)

    def remove_stray(self, agent: AgentRecord, launch_id: str) -> None:
        self.remove(agent, self.strays[agent].pop(launch_id))

    def remove_strays(self, agent: AgentRecord) -> None:
        for stray in reversed(self.strays.pop(agent, {}).values()):
            self.remove(agent, stray)

    def _group_with(self, agent: AgentRecord, allocation: Allocation) -> LaunchGroup | None:
        return next((group for group in self.groups_on(agent) if group.allocation is allocation), None)

    def _fit(self, agent: AgentRecord, group: LaunchGroup) -> None:
        """Makes the group's allocation as large as its launches need."""
        if agent.unreachable:
            return
        size, gpus = _size_of(group.launches), _gpus_of(group.launches)
        # All that is being evicted is promised to its claimant, so none of it is freed early.
        if group.evicting and group.allocation and _covers(group.allocation, size, gpus):
            return
        while True:
            try:
                self._book(agent, group, size, gpus)
                return
            except EvenhandError:
                # A kept allocation may have been given away by an earlier master, so it yields to whatever runs.
                if group.kept_for:
                    self._release(agent, group)
                    return
                kept = [each for each in self.groups_on(agent) if each.kept_for and each.allocation]
                if not kept:
                    raise
                self._release(agent, kept[0])

    def _book(self, agent: AgentRecord, group: LaunchGroup, size: Resources, gpus: GpuParts) -> None:
        allocator, booked = self._cluster.allocator, group.allocation
        payer = next((each for each in group.launches if each.framework_id != _NOBODY), group.launches[0])
        if booked is not None:
            # Only an agent's report changes who pays, by a stray, or brings an earlier start to light.
            is_same_payer = (booked.framework_id, booked.role) == (payer.framework_id, payer.role)
            if is_same_payer and payer.owner in ("", booked.owner) and group.started_at >= booked.started_at:
                if booked.resources != size or (gpus and booked.gpus != gpus):
                    allocator.resize(booked, size, gpus)
                return
            group.allocation = None
            allocator.release(booked, ran_its_course=False)
        group.allocation = allocator.adopt(
            *(payer.framework_id, payer.role, agent.spec.id, size, group.started_at),
            owner=payer.owner,
            preemptible=payer.preemptible,
            time_limit_seconds=group.deadline - group.started_at,
            endless=payer.task.endless,
            gang=payer.gang,
            gpus=gpus,
        )

    def _release(self, agent: AgentRecord, group: LaunchGroup, *, ran_its_course: bool = False) -> None:
        groups = self._groups[agent]
        del groups[group.launches[0].group_id]
        if not groups:
            del self._groups[agent]
        if group.kept_for:
            self._stop_keeping(group)
        if group.allocation is not None:
            self._cluster.allocator.release(group.allocation, ran_its_course=ran_its_course)

    def _stop_keeping(self, group: LaunchGroup) -> None:
        group.kept_for, group.inherited = None, False
        self._cluster.cancel_wake(self._expire, group)

    def _expire(self, group: LaunchGroup) -> None:
        if group.kept_for:
            self.remove(group.kept_for.agent, group.kept_for.launch)


def _deadline_of(launch: Launch, started_at: float) -> float:
    return started_at + (launch.task.time_limit_seconds or math.inf)


def _size_of(launches: Iterable[Launch]) -> Resources:
    size = NOTHING
    for launch in launches:
        size += launch.resources - size
    return size


def _gpus_of(launches: Iterable[Launch]) -> GpuParts:
    gpus: dict[str, int] = {}
    for launch in launches:
        for gpu_id, part in launch.gpus.items():
            gpus[gpu_id] = max(part, gpus.get(gpu_id, 0))
    return gpus


def _covers(allocation: Allocation, size: Resources, gpus: GpuParts) -> bool:
    on_devices = all(part <= allocation.gpus.get(gpu_id, 0) for gpu_id, part in gpus.items())
    return on_devices and allocation.resources.contains(without_gpus(size) if gpus else size)


def _is_latest(task: TaskRecord, group: LaunchGroup) -> bool:
    """Whether every other launch is on its way out. Their order tells nothing, since agents report them in any."""
    replaced = {each.task.replaces for each in group.launches}
    others = (task.framework.tasks.get(each.launch_id) for each in group.launches if each is not task.launch)
    return task.launch.launch_id not in replaced and all(
        other is not None and (other.launch.launch_id in replaced or other.latest.state is TaskState.KILLING)
        for other in others
    )
