import pytest

from evenhand.model import AgentState, FrameworkSpec, calls
from evenhand.model.agent_messages import KillLaunch
from tests.master.driver import Framework


@pytest.fixture
def peers(driver):
    agent, framework = driver.agent(), driver.framework(demand=0)
    agent.update(framework.launch("t"), "RUNNING")
    return agent, framework


def cut(driver, *peers):
    """Pings notice each in its own time."""
    for peer in peers:
        peer.disconnect()
        driver.advance(15)


def states(driver):
    return [agent.state for agent in driver.views.agents()]


def local_framework(driver):
    framework = Framework(driver, is_local=True)
    framework.call(calls.Subscribe(FrameworkSpec("local"), "", ["*"]))
    return framework


@pytest.mark.parametrize("then", ["goes on", "restarts", "restarts and waits"])
def test_time_without_any_peer_counts_against_none(driver, peers, then):
    agent, framework = peers
    cut(driver, framework, agent)
    driver.advance(3600)
    assert states(driver) == [AgentState.ACTIVE] and driver.core.should_step_down
    if then != "goes on":
        driver.restart()
        driver.advance(3600 * (then == "restarts and waits"))

    agent.register(rejoining=True)
    driver.advance(59)
    assert agent.take(KillLaunch) == [] and not driver.core.should_step_down
    driver.advance(2)
    assert len(agent.take(KillLaunch)) == 1


def test_a_peer_on_the_masters_own_machine_does_not_show_that_it_is_reached(driver, peers):
    agent, framework = peers
    local_framework(driver)
    cut(driver, agent, framework)
    local_framework(driver)
    driver.advance(3600)
    assert states(driver) == [AgentState.ACTIVE]
    driver.framework(framework_id=framework.id)
    driver.advance(61)
    assert states(driver) == [AgentState.UNREACHABLE]


def test_time_counts_while_one_peer_is_left(driver, peers):
    driver.agent("witness")
    cut(driver, *peers)
    driver.advance(61)
    assert states(driver) == [AgentState.UNREACHABLE, AgentState.ACTIVE] and not driver.core.should_step_down


def test_peers_that_go_one_after_another_were_not_lost_at_once(driver, peers):
    agent, framework = peers
    framework.disconnect()
    driver.advance(41)
    agent.disconnect()
    driver.advance(61)
    assert states(driver) == [AgentState.UNREACHABLE]


def test_peers_that_are_back_at_once_cost_no_lead(driver, peers):
    agent, framework = peers
    agent.disconnect()
    framework.disconnect()
    driver.advance(2)
    agent.register(rejoining=True)
    driver.advance(20)
    assert not driver.core.should_step_down
    kinds = [event.kind for event in driver.core.take_events_to_log() if event.kind.startswith("master.")]
    assert kinds == ["master.leading", "master.isolated", "master.reached"]
