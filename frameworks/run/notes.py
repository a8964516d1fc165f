"""What a run tells the user about its copies, without saying the same for each."""

from evenhand.frameworks.run.ending import explanation, was_refused
from evenhand.frameworks.run.sink import Sink
from evenhand.model import TaskReason, TaskState, TaskUpdate


class Notes:
    def __init__(self, err: Sink) -> None:
        self._err = err
        self._unreachable_agents: set[str] = set()
        self._refusals: set[str] = set()

    def follow_agent(self, update: TaskUpdate) -> None:
        agent = update.agent_id
        if update.state is TaskState.UNREACHABLE:
            if agent not in self._unreachable_agents:
                self._unreachable_agents.add(agent)
                self._err.note(
                    f"agent {agent} is unreachable; waiting for it, as {update.task_id} may still be running"
                )
        elif update.state is not TaskState.UNKNOWN and agent in self._unreachable_agents:
            self._unreachable_agents.remove(agent)
            if update.reason is not TaskReason.AGENT_REMOVED:
                self._err.note(f"agent {agent} is back")

    def explain_ending(self, update: TaskUpdate, *, runs_again: bool) -> None:
        if was_refused(update):
            if update.message in self._refusals:
                return
            self._refusals.add(update.message)
        if line := explanation(update):
            self._err.note(f"{line}; it will run again" if runs_again else line)
