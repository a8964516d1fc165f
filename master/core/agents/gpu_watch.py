"""Follows how tasks fare on each GPU, and has one set aside when it is to blame for their failures."""

import signal

from evenhand.master.core.agents.gpu_blame import QUICK_SECONDS, Blame, Like
from evenhand.master.core.agents.gpus import Gpus
from evenhand.master.core.state import AgentRecord, Cluster, TaskRecord
from evenhand.master.core.stored.journal import StoredChange
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.model.gpus import GpuName
from evenhand.model.tasks import TaskReason, TaskState

# Any other signal was somebody's doing, or the kernel's for want of memory.
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


class GpuWatch:
    def __init__(self, cluster: Cluster, tasks: Tasks, gpus: Gpus) -> None:
        self._cluster = cluster
        self._gpus = gpus
        self._blame = Blame(self._is_in_service)
        # Those that are being stored as set aside.
        self._leaving: set[GpuName] = set()
        tasks.gpu_listeners.append(self._follow)
        gpus.listeners.append(self._blame.acquit)

    def _follow(self, task: TaskRecord) -> None:
        cluster, state = self._cluster, task.latest.state
        if state is TaskState.RUNNING:
            cluster.wake_by(cluster.now + QUICK_SECONDS, self._lasted, task)
        elif state.is_terminal:
            cluster.cancel_wake(self._lasted, task)
            if state is TaskState.FINISHED:
                self._ran_well(task)
            elif self._tells_of_its_device(task):
                for device, like in _likes_of(task).items():
                    self._blame.failed(device, like, cluster.now)
                    self._judge(device)

    def _lasted(self, task: TaskRecord) -> None:
        # While its agent is away, it may have failed long ago.
        if task.agent.link is not None:
            self._ran_well(task)

    def _ran_well(self, task: TaskRecord) -> None:
        cluster = self._cluster
        for device, like in _likes_of(task).items():
            for suspect in self._blame.ran_well(device, like, task.launch.launch_id, task.launched_at, cluster.now):
                # A task that is on it may yet clear it.
                if self._is_in_service(suspect) and not _tasks_on(cluster.agents[suspect.agent_id], suspect.gpu_id):
                    self._judge(suspect)

    def _tells_of_its_device(self, task: TaskRecord) -> bool:
        """Whether it has failed at once, with nothing to blame but itself and one device."""
        launch, ending = task.launch, task.latest
        is_own = ending.reason is TaskReason.EXITED or (
            ending.reason is TaskReason.SIGNALED and ending.signal in _CRASHES
        )
        if ending.state is not TaskState.FAILED or not is_own or task.kill is not None or self._is_old(task):
            return False
        if launch.gang or len(launch.gpus) > 1:
            return False
        # A neighbour may have taken all the memory, and one that has lasted shows that the device works.
        neighbours = _tasks_on(task.agent, next(iter(launch.gpus)))
        return all(each.launch.owner == launch.owner and not self._is_old(each) for each in neighbours)

    def _is_old(self, task: TaskRecord) -> bool:
        return self._cluster.now - task.launched_at > QUICK_SECONDS

    def _judge(self, device: GpuName) -> None:
        if self._is_in_service(device) and (verdict := self._blame.verdict(device, self._cluster.now)):
            agent = self._cluster.agents[device.agent_id]
            reason = (
                f"{verdict.failures} tasks in a row failed on it at once, "
                f"while the same commands of {verdict.owners} owners ran well on other GPUs"
            )
            self._leaving.add(device)
            # If it cannot be stored, the next failure tries again.
            change = StoredChange(agent.key, self._gpus.set_aside(agent, device.gpu_id, reason))
            self._cluster.journal.run(change, lambda _: self._leaving.discard(device))

    def _is_in_service(self, device: GpuName) -> bool:
        agent = self._cluster.agents.get(device.agent_id)
        if agent is None or agent.link is None or agent.drain_deadline is not None or agent.problem:
            return False
        is_listed = any(gpu.id == device.gpu_id for gpu in agent.spec.gpus)
        return is_listed and device.gpu_id not in agent.gpu_outages and device not in self._leaving


def _tasks_on(agent: AgentRecord, gpu_id: str) -> list[TaskRecord]:
    return [task for task in agent.live_tasks if gpu_id in task.launch.gpus]


def _likes_of(task: TaskRecord) -> dict[GpuName, Like]:
    """For each of its devices. Those of no known model are taken to be alike only on one agent."""
    launch, spec = task.launch, task.agent.spec
    work = (*launch.task.argv, launch.task.cwd, frozenset(launch.resources.flattened().scalars.items()))
    return {
        GpuName(spec.id, gpu.id): Like(launch.owner, hash((work, gpu.model or spec.id, gpu.memory_mib)))
        for gpu in spec.gpus
        if gpu.id in launch.gpus
    }
