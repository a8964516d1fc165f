import json

from evenhand.master.mesos.state_listings import list_agents
from evenhand.model import AgentState, ReasonKind, Rescinded
from evenhand.model.agent_messages import Condition
from tests.master.driver import ADMIN


def test_a_sick_agent_is_offered_to_nobody_and_says_why_until_it_recovers(driver):
    agent, framework = driver.agent(), driver.framework(demand=1)
    [offer] = framework.offers()
    driver.core.report(agent.link, Condition("its disk\x1b is full"))
    assert [each.offer_id for each in framework.take(Rescinded)] == [offer.id] and framework.offers() == []

    [status] = driver.views.agents()
    assert (status.state, status.problem) == (AgentState.SICK, "its disk is full")
    [of_framework], [of_agent] = (driver.core.explain(ADMIN, name) for name in ("f", "a1"))
    for reason in (of_framework.waiting[0].reasons[0], of_agent.reasons[0]):
        assert reason.kind is ReasonKind.AGENT_SICK and reason.message.endswith(": its disk is full")

    driver.core.report(agent.link, Condition(""))
    assert len(framework.offers()) == 1
    assert [event.kind for event in driver.core.take_events_to_log()][-2:] == ["agent.sick", "agent.recovered"]


def test_to_mesos_clients_a_sick_agent_is_inactive_and_not_draining(driver):
    driver.core.report(driver.agent().link, Condition("its disk is full"))
    [listed] = json.loads(b"".join(list_agents(driver.core, "")))["slaves"]
    assert (listed["active"], listed["deactivated"], "drain_info" in listed) == (False, False, False)


def test_an_agent_that_registers_sick_is_never_offered(driver):
    agent = driver.agent()
    driver.restart()
    framework = driver.framework(demand=1)
    agent.register(rejoining=True, problem="its disk is full")
    assert framework.offers() == []
