"""Agents joining, returning and leaving."""

import contextlib
import dataclasses
from collections.abc import Mapping

from evenhand.master.core.agents.drains import Drains
from evenhand.master.core.agents.presence import Presence
from evenhand.master.core.agents.reports import ReportedTasks, has_ended
from evenhand.master.core.offers.lifecycle import Offers
from evenhand.master.core.operator.kills import OperatorKills
from evenhand.master.core.records import AgentLink, AgentRecord
from evenhand.master.core.rights import check_speaks_for
from evenhand.master.core.state import Cluster
from evenhand.master.core.stored import AGENT, Removal, StoredAgent
from evenhand.master.core.stored.journal import Steps, StoredChange
from evenhand.master.core.tasks.default_sizes import Sizes
from evenhand.master.core.tasks.lifecycle import Tasks
from evenhand.model.agent_messages import Register, Registered
from evenhand.model.errors import ErrorCode, EvenhandError, needs_force, quoted
from evenhand.model.phrases import counted
from evenhand.model.tasks import SHOWN_CHARACTERS, TaskReason, TaskState
from evenhand.wire.tokens import digest_of

_MAX_AGENTS = 200_000
_MAX_REPORTED_TASKS = 200_000
# No registration is under way for longer. After that, an earlier time means only that the agent's clock was set back.
_OVERTAKING_SECONDS = 60.0
_SHUT_DOWN = "the agent was shut down"


class Agents:
    def __init__(
        self,
        cluster: Cluster,
        offers: Offers,
        tasks: Tasks,
        reports: ReportedTasks,
        presence: Presence,
        drains: Drains,
        kills: OperatorKills,
        sizes: Sizes,
    ) -> None:
        self._cluster = cluster
        self._offers = offers
        self._tasks = tasks
        self._reports = reports
        self._presence = presence
        self._drains = drains
        self._kills = kills
        self._sizes = sizes

    def recover(self, stored: Mapping[str, StoredAgent]) -> None:
        for agent_id, row in stored.items():
            agent = self._cluster.agents[agent_id] = AgentRecord(row.spec, row.key_digest, row.reborn_at, stored=row)
            self._sizes.count_agent(row.spec, 1)
            if not row.unreachable:
                self._presence.expect(agent)
            if row.drain_deadline is not None:
                self._drains.set_deadline(agent, row.drain_deadline)

    def register(self, link: AgentLink, message: Register) -> StoredChange | None:
        """None until the last part has come."""
        link.reported += message.tasks
        if len(link.reported) > _MAX_REPORTED_TASKS:
            raise EvenhandError(ErrorCode.OVERLOADED, f"an agent may report a maximum of {_MAX_REPORTED_TASKS} tasks")
        if message.more_tasks:
            return None
        message, link.reported = dataclasses.replace(message, tasks=link.reported), []
        return StoredChange(AGENT + message.agent.id, self._register(link, message), is_bulk=True)

    def disconnected(self, agent: AgentRecord) -> None:
        self._presence.detach(agent, "the agent disconnected")
        self._cluster.record("agent.disconnected", f"agent {agent.spec.id!r} disconnected", agent)

    def set_problem(self, link: AgentLink, agent: AgentRecord, problem: str) -> None:
        """`problem` is why it cannot start tasks, and empty if it can."""
        problem = "".join(filter(str.isprintable, problem[:SHOWN_CHARACTERS]))
        was_sick, link.problem = bool(link.problem), problem
        self._offers.review_agent(agent, "the agent cannot start tasks")
        if problem and not was_sick:
            self._cluster.record("agent.sick", f"agent {agent.spec.id!r} cannot start tasks: {problem}", agent)
        elif was_sick and not problem:
            self._cluster.record("agent.recovered", f"agent {agent.spec.id!r} can start tasks again", agent)

    def set_drain(self, agent: AgentRecord, seconds: float | None, actor: str) -> Steps[None]:
        """None ends the drain."""
        self._check_member(agent)
        if seconds is None and agent.drain_deadline is None:
            return
        deadline = None if seconds is None else self._cluster.now + seconds
        row = agent.to_store()._replace(drain_deadline=deadline)
        yield {agent.key: row.encoded()}
        agent.stored = row
        self._drains.set_deadline(agent, deadline)
        news = "is active again" if seconds is None else f"is draining, and its tasks have {seconds:g} s"
        self._cluster.record(
            "agent.activated" if seconds is None else "agent.draining",
            f"agent {agent.spec.id!r} {news}",
            agent,
            actor=actor,
        )

    def remove(self, agent: AgentRecord, actor: str, *, force: bool) -> Steps[None]:
        self._check_member(agent)
        if not force and (agent.live_tasks or not agent.has_reported):
            tasks = f"still has {len(agent.live_tasks)}" if agent.has_reported else "has not reported, so may have"
            cure = "wait for it" if agent.link is None else "drain it first"
            message = f"agent {agent.spec.id} {tasks} live tasks: {cure}, or force the removal"
            raise needs_force(message)
        yield from self._drop(
            agent, TaskReason.AGENT_REMOVED, "an operator removed the agent", _removed(agent.spec.id), actor
        )

    def leave(self, link: AgentLink, agent: AgentRecord) -> None:
        """If this cannot be stored, the agent is only disconnected."""
        self._cluster.close(link)
        self._presence.detach(agent, _SHUT_DOWN)
        self._cluster.journal.run(StoredChange(agent.key, self._leave(agent)))

    def _leave(self, agent: AgentRecord) -> Steps[None]:
        if agent.link is None and not agent.removed:
            yield from self._drop(agent, TaskReason.AGENT_STOPPED, _SHUT_DOWN, None)

    def _check_member(self, agent: AgentRecord) -> None:
        if agent.removed:
            raise EvenhandError(ErrorCode.NOT_FOUND, f"there is no agent {quoted(agent.spec.id)}")

    def _drop(
        self, agent: AgentRecord, reason: TaskReason, why: str, error: EvenhandError | None, actor: str = ""
    ) -> Steps[None]:
        cluster, agent_id = self._cluster, agent.spec.id
        removal = Removal(cluster.now, why, agent.key_digest if reason is TaskReason.AGENT_STOPPED else "")
        try:
            # Nothing is launched on it while the write is under way.
            agent.removed = True
            self._offers.review_agent(agent, why)
            yield {agent.key: None} | cluster.removed_agents.records(agent_id, removal)
        except EvenhandError:
            agent.removed = False
            self._offers.review_agent(agent, "")
            cluster.save_soon(agent)
            raise
        cluster.removed_agents.add(agent_id, removal)
        del cluster.agents[agent_id]
        self._sizes.count_agent(agent.spec, -1)
        if agent.link is not None:
            cluster.close(agent.link, error)
        self._presence.detach(agent, why)
        self._drains.forget(agent)
        for task in agent.live_tasks:
            self._tasks.end(task, TaskState.GONE, reason, why)
        self._presence.forget(agent)
        cluster.record("agent.removed", f"agent {agent_id!r} is gone: {why}", agent, actor=actor)

    def _register(self, link: AgentLink, message: Register) -> Steps[None]:
        cluster, spec = self._cluster, message.agent
        if link.closed:
            return
        agent, key_digest = cluster.agents.get(spec.id), digest_of(message.key) if message.key else ""
        self._check(link, message, agent, key_digest)
        predecessor = agent or cluster.removed_agents.get(spec.id)
        agent = agent or AgentRecord(spec, key_digest)
        reborn_at = cluster.now if predecessor and predecessor.key_digest != key_digest else agent.reborn_at
        before, row = agent.stored, StoredAgent(spec, key_digest, reborn_at, agent.drain_deadline, unreachable=False)
        if row != before:
            try:
                yield {agent.key: row.encoded()} | cluster.removed_agents.records(spec.id, None)
                agent.stored = row
            except EvenhandError:
                # Being back is no change of the agent's making, so a full disk does not keep it out.
                if before != row._replace(unreachable=True):
                    raise
        elif not message.rejoining and _lacks_a_launch(message, agent):
            # A later master may have removed the agent, which then forgot a task that did start. A write is fenced,
            # so a deposed master stops here instead of calling that task dropped.
            with contextlib.suppress(EvenhandError):
                yield {}
        try:
            self._admit(link, message, agent, row)
        except EvenhandError:
            with contextlib.suppress(EvenhandError):
                yield {agent.key: None if before is None else before.encoded()}
                agent.stored = before
            raise
        cluster.save_soon(agent)

    def _check(self, link: AgentLink, message: Register, agent: AgentRecord | None, key_digest: str) -> None:
        cluster, agent_id = self._cluster, message.agent.id
        cluster.check_term(message.term)
        check_speaks_for(link.holder.principal, agent_id, key_digest, agent.key_digest if agent else None)
        if agent is None and len(cluster.agents) >= _MAX_AGENTS:
            raise EvenhandError(ErrorCode.OVERLOADED, f"the cluster has {_MAX_AGENTS} agents, the maximum: remove some")
        if agent_id in cluster.removed_agents and (message.rejoining or not all(map(has_ended, message.tasks))):
            raise _removed(agent_id)
        # It was held up on a stream that the agent has given up, and would write off what was launched since.
        if agent and message.sent_at < agent.sent_at and cluster.now < agent.registered_at + _OVERTAKING_SECONDS:
            raise EvenhandError(ErrorCode.UNAVAILABLE, "a later registration of this agent has been taken")
        if message.tasks:
            self._reports.check(message)

    def _admit(self, link: AgentLink, message: Register, agent: AgentRecord, row: StoredAgent) -> None:
        cluster, spec, was_unreachable = self._cluster, message.agent, agent.unreachable
        remembers = row.key_digest == agent.key_digest and bool(message.key or message.rejoining)
        if agent.link is not None:
            replaced = EvenhandError(ErrorCode.REPLACED, f"another agent has registered as {spec.id}")
            cluster.close(agent.link, replaced)
            self._presence.detach(agent, "the agent reconnected")
        self._reports.catch_up(agent, message.tasks, remembers=remembers)
        before = agent.spec if spec.id in cluster.agents else None
        self._presence.count_in(agent, spec)
        if spec != before:
            self._sizes.count_agent(spec, 1)
            if before is not None:
                self._sizes.count_agent(before, -1)
        for task in agent.live_tasks if was_unreachable else ():
            self._tasks.announce(task)
        cluster.agents[spec.id] = agent
        cluster.removed_agents.discard(spec.id)
        agent.key_digest, agent.reborn_at, agent.has_reported = row.key_digest, row.reborn_at, True
        agent.knows_term = message.term == cluster.term
        agent.sent_at, agent.registered_at = message.sent_at, cluster.now
        agent.link, link.agent = link, agent
        cluster.tell_agent(link, Registered(cluster.term))
        for reported in message.tasks:
            self._reports.take(agent, reported)
        self._kills.agent_reported(spec.id)
        if agent.drain_deadline is not None:
            self._drains.set_deadline(agent, agent.drain_deadline)
        tasks = counted(len(message.tasks), "task")
        cluster.record("agent.registered", f"agent {spec.id!r} registered with {tasks}", agent)
        self.set_problem(link, agent, message.problem)
        self._presence.stop_waiting(agent)
        if link.closed:
            self.disconnected(agent)


def _lacks_a_launch(message: Register, agent: AgentRecord) -> bool:
    staging = {task.launch.launch_id for task in agent.live_tasks if task.latest.state is TaskState.STAGING}
    return bool(staging and staging.difference(each.launch.launch_id for each in message.tasks))


def _removed(agent_id: str) -> EvenhandError:
    return EvenhandError(ErrorCode.REMOVED, f"an operator removed agent {agent_id}")
