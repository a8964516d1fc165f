"""How a task's last update becomes an exit status and a line for the user."""

import signal

from evenhand.frameworks.evictions import eviction_in_words
from evenhand.model import TaskReason, TaskState, TaskUpdate

SIGNALED = 128

_REFUSALS = (TaskReason.START_FAILED, TaskReason.USER_REFUSED, TaskReason.FORBIDDEN)
_KILLERS = {
    TaskReason.KILLED_BY_OPERATOR: "by an operator",
    TaskReason.FRAMEWORK_REMOVED: "because its framework was removed",
    TaskReason.AGENT_DRAINED: "because its agent was drained",
    TaskReason.AGENT_REMOVED: "because its agent was removed",
    TaskReason.AGENT_STOPPED: "because its agent was stopped",
}


def exit_status(update: TaskUpdate) -> int:
    """Only a task that finished gives 0, even if one that was killed exited with it."""
    if update.state is TaskState.FINISHED:
        return 0
    if update.reason is TaskReason.OUT_OF_MEMORY:
        return SIGNALED + signal.SIGKILL
    if update.signal:
        return SIGNALED + update.signal
    return update.exit_code or (SIGNALED + signal.SIGTERM if update.state is TaskState.KILLED else 1)


def explanation(update: TaskUpdate) -> str:
    """Empty if the command ended by itself, or at this framework's wish."""
    if update.reason in (TaskReason.EXITED, TaskReason.KILLED_BY_FRAMEWORK) or update.state is TaskState.FINISHED:
        return ""
    if update.reason is TaskReason.OUT_OF_MEMORY:
        return f"{update.task_id} {update.message or 'ran out of memory'}: raise --mem"
    if update.reason is TaskReason.EVICTED:
        return f"{update.task_id} was {eviction_in_words(update.message)}"
    if update.state is TaskState.KILLED:
        return f"{update.task_id} was killed {_KILLERS.get(update.reason, 'by the cluster')}"
    if update.reason is TaskReason.SIGNALED:
        return f"{update.task_id} was ended by signal {update.signal}"
    if update.reason is TaskReason.AGENT_FAULT:
        return f"{update.task_id} failed through no fault of its own, on {update.agent_id}: {update.message}"
    what = "could not start" if was_refused(update) else "was lost"
    return f"{update.task_id} {what}: {update.message or update.reason.value.replace('_', ' ')}"


def was_refused(update: TaskUpdate) -> bool:
    return update.state is TaskState.ERROR or update.reason in _REFUSALS


def agent_is_gone(update: TaskUpdate) -> bool:
    return update.state is TaskState.GONE or update.reason in (TaskReason.AGENT_STOPPED, TaskReason.AGENT_REMOVED)
