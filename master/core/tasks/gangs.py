"""Keeps a gang from running in part: once one of its tasks is lost to it, the others are killed.

A task that has finished stays on the books until its gang has, so its agent keeps it too. That is how a later master
tells it from one that never started.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from evenhand.master.core.state import Cluster, TaskRecord
from evenhand.model.gangs import GangPlace
from evenhand.model.tasks import TaskReason, TaskState


@dataclass(slots=True, eq=False, repr=False)
class _Gang:
    id: str
    # How many of its tasks this master has yet to hear of, and how many of the others have yet to end.
    unseen: int
    live: int = 0
    members: dict[TaskRecord, None] = field(default_factory=dict)
    # Once it is broken: the reason, the grace period and the message of its kills.
    ending: tuple[TaskReason, float | None, str] | None = None


class Gangs:
    """It calls `kill` with a task and how to kill it, and `settle` with an ended task that it no longer keeps."""

    def __init__(
        self,
        cluster: Cluster,
        kill: Callable[[TaskRecord, TaskReason, float | None, str], None],
        settle: Callable[[TaskRecord], None],
    ) -> None:
        self._cluster = cluster
        self._kill = kill
        self._settle = settle
        self._gangs: dict[str, _Gang] = {}

    def add(self, task: TaskRecord, *, is_adopted: bool) -> None:
        member = task.launch.gang
        assert member is not None
        gang = self._gangs.get(member.gang_id) or _Gang(member.gang_id, member.size)
        self._gangs[gang.id], gang.members[task] = gang, None
        gang.unseen, gang.live = gang.unseen - 1, gang.live + 1
        if is_adopted:
            self._review_soon(gang)

    def all_reported(self) -> None:
        for gang in [each for each in self._gangs.values() if each.unseen > 0]:
            self._review_soon(gang)
            self._forget_if_over(gang)

    def ended(self, task: TaskRecord) -> None:
        gang, update = self._gang_of(task), task.latest
        gang.live -= 1
        if update.state is not TaskState.FINISHED:
            cause = update.message or update.reason.value.replace("_", " ")
            self.lost(task, f"exited with {update.exit_code}" if update.exit_code else f"ended: {cause}")
        elif not gang.live:
            self._settle_others(gang, task)

    def killed(self, task: TaskRecord, reason: TaskReason, grace_seconds: float | None, message: str) -> None:
        """A framework that kills one kills them all, with the grace period that it has chosen."""
        if reason is TaskReason.KILLED_BY_FRAMEWORK:
            self._break(self._gang_of(task), (reason, grace_seconds, ""))
        else:
            self.lost(task, f"was stopped: {message or reason.value.replace('_', ' ')}")

    def lost(self, task: TaskRecord, how: str) -> None:
        cause = f"task {task.launch.task.id} on {task.agent.spec.id} {how}"
        self._break(self._gang_of(task), (TaskReason.GANG_BROKEN, None, cause))

    def keeps(self, task: TaskRecord) -> bool:
        """Whether an ended task is still needed."""
        gang = self._gang_of(task)
        return gang.ending is None and (gang.live > 0 or gang.unseen > 0)

    def remove(self, task: TaskRecord) -> None:
        gang = self._gang_of(task)
        del gang.members[task]
        self._forget_if_over(gang)

    def _forget_if_over(self, gang: _Gang) -> None:
        """An agent that is awaited may yet report a task of a gang that is known to be broken."""
        if not gang.members and not (gang.unseen > 0 and self._cluster.awaited):
            del self._gangs[gang.id]
            self._cluster.cancel_wake(self._review, gang)

    def _gang_of(self, task: TaskRecord) -> _Gang:
        assert task.launch.gang is not None
        return self._gangs[task.launch.gang.gang_id]

    def _break(self, gang: _Gang, kill: tuple[TaskReason, float | None, str]) -> None:
        if gang.ending is None:
            gang.ending = kill
            self._review_soon(gang)

    def _review_soon(self, gang: _Gang) -> None:
        """After the step that is under way, which may report or kill its other tasks for reasons of their own."""
        self._cluster.wake_at(self._cluster.now, self._review, gang)

    def _review(self, gang: _Gang) -> None:
        if gang.ending is None and gang.unseen > 0 and not self._cluster.awaited:
            gang.ending = TaskReason.GANG_BROKEN, None, "some of its tasks were not found after a restart of the master"
        if gang.ending is not None:
            for task in [each for each in gang.members if each.kill is None]:
                self._kill(task, *gang.ending)
            self._settle_others(gang, None)

    def _settle_others(self, gang: _Gang, task: TaskRecord | None) -> None:
        for each in [each for each in gang.members if each is not task and not each.unacknowledged]:
            self._settle(each)


def variables_of(places: Sequence[GangPlace], port: int | None, has_gpus: Sequence[bool]) -> list[dict[str, str]]:
    """Each task's, by rank. The gang meets at `port` on its first agent."""
    size, host = str(len(has_gpus)), places[0].hostname
    shared = {"EVENHAND_GANG_SIZE": size, "WORLD_SIZE": size, "MASTER_ADDR": host}
    shared["EVENHAND_GANG_HOSTS"] = ",".join(dict.fromkeys(place.hostname for place in places))
    if port is not None:
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        shared |= {"EVENHAND_GANG_ADDRESS": address, "MASTER_PORT": str(port)}
    local_ranks = (str(local) for place in places for local in range(place.tasks))
    return [
        {
            **shared,
            "EVENHAND_GANG_RANK": str(rank),
            "RANK": str(rank),
            "EVENHAND_GANG_LOCAL_RANK": local,
            # PyTorch takes it for the number of the GPU, and a task sees only its own.
            "LOCAL_RANK": "0" if has_gpus[rank] else local,
        }
        for rank, local in enumerate(local_ranks)
    ]
