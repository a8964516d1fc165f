"""What is booked on an agent for its tasks.

A launch has a room to itself until another replaces it. The two then share the room, since they never run at once,
and it is as large as the larger of them in each resource. A task that has ended may keep its room for a while.
"""

import dataclasses
from collections.abc import Iterable

from evenhand.allocator import Allocation
from evenhand.master.core.offers.backoff import AgentBackoff
from evenhand.master.core.records import AgentRecord, FrameworkRecord, Room, TaskRecord
from evenhand.master.core.shards.rounds import Shards
from evenhand.master.core.state import Cluster
from evenhand.model.agent_messages import Launch
from evenhand.model.errors import ErrorCode, EvenhandError, quoted
from evenhand.model.resources import NOTHING, Resources
from evenhand.model.tasks import TaskState

# The allocator's name for the owner of stray tasks; no framework's id can be empty.
_NOBODY = ""
# An agent ends all but two at once, so only a flood gets here, and each change to a room looks at every tenant.
_MAX_TENANTS = 16


class Rooms:
    def __init__(self, cluster: Cluster, backoff: AgentBackoff, shards: Shards) -> None:
        self._cluster = cluster
        self._backoff = backoff
        self._shards = shards
        cluster.allocator.add_framework(_NOBODY, ())

    def enter(self, agent: AgentRecord, launch: Launch, since: float, allocation: Allocation | None = None) -> None:
        """For a live launch. Without `allocation` it is running already, and the agent is known to have space."""
        if self._shards.watches_load:
            self._shards.load_changed()
        room = agent.rooms.get(room_id := launch.room_id)
        if room is None:
            room = agent.rooms[room_id] = Room((launch,), allocation, since=since)
            if allocation is not None:
                return
        else:
            room.tenants = (launch,) if room.kept_for else (*room.tenants, launch)
            room.since = min(room.since, since)
            if room.kept_for:
                self._stop_keeping(room)
        self._book(agent, room)

    def enter_as_stray(self, agent: AgentRecord, launch: Launch, role: str) -> None:
        stray = dataclasses.replace(launch, framework_id=_NOBODY, role=role, preemptible=False)
        agent.strays[launch.launch_id] = stray
        self.enter(agent, stray, self._cluster.now)

    def leave(self, agent: AgentRecord, launch: Launch) -> bool:
        """Frees what no other tenant needs. False if the launch was in no room."""
        room = room_of(agent, launch)
        if room is None:
            return False
        if self._shards.watches_load:
            self._shards.load_changed()
        if len(room.tenants) == 1:
            self._close(agent, room)
        else:
            room.tenants = tuple(each for each in room.tenants if each is not launch)
            self._book(agent, room)
        self._backoff.resources_returned(agent)
        return True

    def keep(self, task: TaskRecord, seconds: float) -> None:
        """For a task that has ended. A room that it still shares goes on without it."""
        agent, launch = task.agent, task.launch
        room = agent.rooms.setdefault(launch.room_id, Room((launch,), None, inherited=True, since=task.launched_at))
        if room.kept_for and room.kept_for.latest.time < task.latest.time:
            # An agent may report the endings of a task and of its replacement in either order.
            room.tenants = (launch,)
        if len(room.tenants) > 1 or room.tenants[0] is not launch or room.condemned:
            self.leave(agent, launch)
            return
        room.kept_for = task
        self._cluster.wake_at(self._cluster.now + seconds, self._expire, room)
        self._book(agent, room)

    def condemn(self, agent: AgentRecord, allocation: Allocation) -> list[TaskRecord]:
        """Gives the tasks that must end for the allocation to be free. A room that is only kept is free at once."""
        room = next((each for each in agent.rooms.values() if each.allocation is allocation), None)
        if room is None:
            return []
        if room.kept_for:
            self.leave(agent, room.kept_for.launch)
            return []
        room.condemned = True
        return [agent.tasks[each.launch_id] for each in room.tenants if each.framework_id != _NOBODY]

    def allocation_to_take_over(self, framework: FrameworkRecord, launch_id: str) -> Allocation | EvenhandError:
        """That of the launch which is to be replaced, or why it cannot be now."""
        cluster, task = self._cluster, framework.tasks.get(launch_id)
        room = None if task is None else room_of(task.agent, task.launch)
        if task is None and cluster.awaited:
            code, why = ErrorCode.UNAVAILABLE, "may be on an agent that the master has yet to hear from"
        elif task is None or room is None:
            code, why = ErrorCode.NOT_FOUND, "holds no room"
        elif task.agent.link is None or task.agent.removed or room.allocation is None:
            code, why = ErrorCode.UNAVAILABLE, "is on an agent that is away"
        elif task.agent.is_stopping:
            code, why = ErrorCode.CONFLICT, "is on an agent that is stopping"
        elif task.agent.problem:
            code, why = ErrorCode.CONFLICT, f"is on an agent that cannot start tasks: {task.agent.problem}"
        elif task.agent.drain_deadline is not None:
            code, why = ErrorCode.CONFLICT, "is on an agent that is draining"
        elif room.condemned:
            code, why = ErrorCode.CONFLICT, "is being evicted"
        elif len(room.tenants) >= _MAX_TENANTS:
            code, why = ErrorCode.UNAVAILABLE, f"is the last of {_MAX_TENANTS} launches in one room: wait for the agent"
        elif not _is_last_in_line(task, room):
            code, why = ErrorCode.CONFLICT, "is already being replaced"
        elif task.kill is not None or task.latest.state is TaskState.KILLING:
            code, why = ErrorCode.CONFLICT, "is being killed"
        elif room.inherited and cluster.allocator.may_be_over_limit(room.allocation):
            code, why = ErrorCode.UNAVAILABLE, "is in a role under a limit, and some agents have yet to report"
        elif room.inherited and cluster.allocator.is_over_limit(room.allocation):
            self.leave(task.agent, task.launch)
            code, why = ErrorCode.NOT_FOUND, "ended under an earlier master, and its role's limit leaves it no room"
        else:
            return room.allocation
        return EvenhandError(code, f"launch {quoted(launch_id)} {why}", "replaces")

    def book_all(self, agent: AgentRecord) -> None:
        """The allocator has just been given the agent."""
        for room in sorted(agent.rooms.values(), key=lambda room: room.kept_for is not None):
            self._book(agent, room)

    def unbook_all(self, agent: AgentRecord) -> None:
        """The allocator has just lost the agent, with all that was booked on it."""
        for room in agent.rooms.values():
            room.allocation = None
        self.drop_strays(agent)

    def drop_strays(self, agent: AgentRecord) -> None:
        while agent.strays:
            self.leave(agent, agent.strays.popitem()[1])

    def _book(self, agent: AgentRecord, room: Room) -> None:
        """Makes the allocation fit the tenants."""
        # Booked afresh, a condemned room would no longer be its claimant's.
        if agent.unreachable or (room.condemned and room.allocation and _covers(room.allocation, room.tenants)):
            return
        allocator, booked, size = self._cluster.allocator, room.allocation, size_of(room.tenants)
        payer = next((each for each in room.tenants if each.framework_id != _NOBODY), room.tenants[0])
        if booked is not None:
            if (booked.framework_id, booked.role, booked.resources) == (payer.framework_id, payer.role, size):
                return
            room.allocation = None
            allocator.release(booked)
        since = room.since if payer.preemptible else None
        while room.allocation is None:
            try:
                room.allocation = allocator.adopt(
                    payer.framework_id, payer.role, agent.spec.id, size, preemptible_since=since
                )
            except EvenhandError:
                # A kept room may have been given away by an earlier master, so it yields to whatever runs.
                if room.kept_for:
                    self._close(agent, room)
                    return
                kept = [each for each in agent.rooms.values() if each.kept_for and each.allocation]
                if not kept:
                    raise
                self._close(agent, kept[0])

    def _close(self, agent: AgentRecord, room: Room) -> None:
        del agent.rooms[room.tenants[0].room_id]
        if room.kept_for:
            self._stop_keeping(room)
        if room.allocation is not None:
            self._cluster.allocator.release(room.allocation)

    def _stop_keeping(self, room: Room) -> None:
        room.kept_for, room.inherited = None, False
        self._cluster.cancel_wake(self._expire, room)

    def _expire(self, room: Room) -> None:
        if room.kept_for:
            self.leave(room.kept_for.agent, room.kept_for.launch)


def room_of(agent: AgentRecord, launch: Launch) -> Room | None:
    room = agent.rooms.get(launch.room_id)
    # By identity, since a stray has the id of the launch that was written off.
    for tenant in room.tenants if room else ():
        if tenant is launch:
            return room
    return None


def size_of(tenants: Iterable[Launch]) -> Resources:
    size = NOTHING
    for launch in tenants:
        size += launch.resources - size
    return size


def _covers(allocation: Allocation, tenants: Iterable[Launch]) -> bool:
    return allocation.resources.contains(size_of(tenants))


def _is_last_in_line(task: TaskRecord, room: Room) -> bool:
    """Every other tenant is on its way out. Their order tells nothing, since agents report them in any."""
    replaced = {each.task.replaces for each in room.tenants}
    others = (task.framework.tasks.get(each.launch_id) for each in room.tenants if each is not task.launch)
    return task.launch.launch_id not in replaced and all(
        other is not None and (other.launch.launch_id in replaced or other.latest.state is TaskState.KILLING)
        for other in others
    )
