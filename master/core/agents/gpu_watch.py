"""Follows how tasks fare on each GPU. An owner whose tasks accuse one is kept off it, and two have it set aside."""

import signal

from evenhand.master.core.agents.gpu_blame import MEMORY_SECONDS, QUICK_SECONDS, Blame, Like
from evenhand.master.core.agents.gpus import Gpus
from evenhand.master.core.state import AgentRecord, Cluster, TaskRecord
from evenhand.master.core.stored.journal import StoredChange
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.model.gpus import GpuName
from evenhand.model.tasks import TaskReason, TaskState

# One alone could have a script that fails on one device on purpose.
_OWNERS_TO_SET_ASIDE = 2
# Any other signal was somebody's doing, or the kernel's for want of memory.
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV)


class GpuWatch:
    def __init__(self, cluster: Cluster, tasks: Tasks, gpus: Gpus) -> None:
        self._cluster = cluster
        self._gpus = gpus
        self._blame = Blame(self._is_in_service)
        # Those that are being stored as set aside.
        self._leaving: set[GpuName] = set()
        self._avoiders: dict[GpuName, set[str]] = {}
        tasks.gpu_listeners.append(self._follow)
        gpus.listeners.append(self._acquit)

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
            self._stop_avoiding(device)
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
        if not (self._is_in_service(device) and (verdict := self._blame.verdict(device, self._cluster.now))):
            return
        agent = self._cluster.agents[device.agent_id]
        failures = f"{verdict.failures} tasks in a row failed on it at once"
        if len(verdict.owners) < _OWNERS_TO_SET_ASIDE:
            self._avoid(agent, device, verdict.owners[0], f"{failures}, while the same command ran well on other GPUs")
            return
        reason = f"{failures}, while the same commands of {len(verdict.owners)} owners ran well on other GPUs"
        self._leaving.add(device)
        # If it cannot be stored, the next failure tries again.
        change = StoredChange(agent.key, self._gpus.set_aside(agent, device.gpu_id, reason))
        self._cluster.journal.run(change, lambda _: self._leaving.discard(device))

    def _avoid(self, agent: AgentRecord, device: GpuName, owner: str, reason: str) -> None:
        if owner not in (owners := self._avoiders.setdefault(device, set())):
            owners.add(owner)
            self._tell_allocator(owner)
            self._cluster.wake_at(self._cluster.now + MEMORY_SECONDS, self._stop_avoiding, device)
            self._gpus.record_avoided(agent, device.gpu_id, owner, reason)

    def _acquit(self, device: GpuName) -> None:
        self._blame.acquit(device)
        self._stop_avoiding(device)

    def _stop_avoiding(self, device: GpuName) -> None:
        for owner in self._avoiders.pop(device, ()):
            self._cluster.cancel_wake(self._stop_avoiding, device)
            self._tell_allocator(owner)

    def _tell_allocator(self, owner: str) -> None:
        devices = [device for device, owners in self._avoiders.items() if owner in owners]
        self._cluster.allocator.set_avoided_gpus(owner, devices)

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
