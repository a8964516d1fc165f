"""Makes a backup safe to start from, however old it is."""

from collections.abc import Mapping

from evenhand.master.core.stored import AGENT, FRAMEWORK, REMOVED_AGENT, decode_state
from evenhand.model.checks import YEAR_SECONDS


def restorable(records: Mapping[str, bytes], now: float) -> dict[str, bytes]:
    """Without what may since have been undone, and would now end running tasks."""
    state = decode_state(records)
    safe = {key: record for key, record in records.items() if not key.startswith(REMOVED_AGENT)}
    for framework_id, framework in state.frameworks.items():
        safe[FRAMEWORK + framework_id] = framework._replace(instance="", deadline=None).encoded()
    for agent_id, agent in state.agents.items():
        if agent.drain_deadline is not None and agent.drain_deadline <= now:
            safe[AGENT + agent_id] = agent._replace(drain_deadline=now + YEAR_SECONDS).encoded()
    return safe
