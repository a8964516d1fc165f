"""Takes an agent out of service, giving its frameworks time to move their tasks."""

from evenhand.master.core.offers.lifecycle import Offers
from evenhand.master.core.shards.rounds import Shards
from evenhand.master.core.state import AgentRecord, Cluster, FrameworkRecord
from evenhand.master.core.stored.journal import Steps
from evenhand.master.core.stored.saver import Saver
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.model.events import DrainNotice
from evenhand.model.tasks import TaskReason


class Drains:
    def __init__(self, cluster: Cluster, saver: Saver, offers: Offers, tasks: Tasks, shards: Shards) -> None:
        self._cluster = cluster
        self._saver = saver
        self._offers = offers
        self._tasks = tasks
        self._shards = shards
        self._draining: dict[AgentRecord, None] = {}

    def change(self, agent: AgentRecord, seconds: float | None, actor: str) -> Steps[None]:
        """Stores and applies a drain that gives the tasks `seconds`. None ends the drain."""
        agent.check_not_removed()
        if seconds is None and agent.drain_deadline is None:
            return
        deadline = None if seconds is None else self._cluster.now + seconds
        yield from self._saver.save(agent, agent.to_store()._replace(drain_deadline=deadline))
        self.set_deadline(agent, deadline)
        news = "is active again" if seconds is None else f"is draining, and its tasks have {seconds:g} s"
        self._cluster.record(
            "agent.activated" if seconds is None else "agent.draining",
            f"agent {agent.spec.id!r} {news}",
            agent,
            actor=actor,
        )

    def set_deadline(self, agent: AgentRecord, deadline: float | None) -> None:
        """Applies a deadline that is stored already. None ends the drain."""
        self.forget(agent)
        agent.drain_deadline = deadline
        if deadline is not None:
            self._draining[agent] = None
            self._cluster.wake_at(deadline, self._kill_stragglers, agent)
        self._offers.review_agent(agent, "the agent is being drained")
        self._shards.agents_changed()
        for framework in dict.fromkeys(task.framework for task in agent.live_tasks):
            self._cluster.links.tell_framework(framework.link, DrainNotice(agent.spec.id, deadline))

    def repeat_notices(self, framework: FrameworkRecord) -> None:
        for agent in self._draining if framework.live_tasks else ():
            if any(task.framework is framework for task in agent.live_tasks):
                self._cluster.links.tell_framework(framework.link, DrainNotice(agent.spec.id, agent.drain_deadline))

    def forget(self, agent: AgentRecord) -> None:
        self._draining.pop(agent, None)
        self._cluster.cancel_wake(self._kill_stragglers, agent)

    def _kill_stragglers(self, agent: AgentRecord) -> None:
        for task in agent.live_tasks:
            self._tasks.kill(task, TaskReason.AGENT_DRAINED)
