"""Agents that go silent, and a master that does."""

import pytest

from evenhand.model import AgentState, RoleChange, calls
from evenhand.model.agent_messages import KillLaunch
from tests.master.driver import ADMIN


@pytest.fixture
def agent(driver):
    return driver.agent()


@pytest.fixture
def framework(driver, agent):
    return driver.framework(role="eng", demand=0)


@pytest.fixture
def silent(agent, framework):
    """The launch id of a running task, whose agent has just lost its connection."""
    launch_id = framework.launch("t")
    framework.acknowledge(launch_id, agent.update(launch_id, "RUNNING").sequence)
    framework.states()
    agent.disconnect()
    return launch_id


def state_of(driver):
    return driver.views.agent(driver.views.find_agent("a1")).state


def test_it_becomes_unreachable_at_the_timeout_and_stops_counting(driver, framework, silent):
    driver.advance(59.9)
    assert (framework.states(), driver.used["cpus"]) == ([], 1000)
    driver.advance(0.1)
    assert (framework.states(), state_of(driver)) == ([("t", "UNREACHABLE")], AgentState.UNREACHABLE)
    assert driver.used == driver.views.cluster("").total == {}
    assert driver.views.find_task(ADMIN, "t").update.state.name == "UNREACHABLE"
    framework.call(calls.Reconcile())
    assert framework.states() == [("t", "UNREACHABLE")]


@pytest.mark.parametrize("ended", [False, True])
def test_its_return_brings_the_true_state_and_kills_nothing_even_past_a_limit(driver, agent, framework, silent, ended):
    driver.operations.update_roles([RoleChange("eng", limit={"cpus": 1000})])
    driver.advance(60)
    driver.agent("a2")
    framework.launch("replacement")
    framework.states()
    if ended:
        agent.update(silent, "FAILED")
    agent.register(rejoining=True)
    assert framework.states() == [("t", "FAILED" if ended else "RUNNING")]
    assert (driver.used["cpus"], agent.take(KillLaunch)) == (1000 if ended else 2000, [])
    assert state_of(driver) is AgentState.ACTIVE


def test_a_kill_waits_for_its_return(driver, agent, framework, silent):
    driver.advance(60)
    framework.call(calls.Kill("t"))
    agent.register(rejoining=True)
    assert [order.launch_id for order in agent.take(KillLaunch)] == [silent]


def test_removing_it_ends_its_tasks(driver, framework, silent):
    driver.advance(60)
    driver.operations.remove_agent("a1", force=True)
    assert framework.states() == [("t", "UNREACHABLE"), ("t", "GONE")]


def test_a_later_master_does_not_wait_for_it(driver, silent):
    driver.advance(60)
    driver.restart()
    assert (driver.views.cluster("").awaited_agents, state_of(driver)) == (0, AgentState.UNREACHABLE)


@pytest.mark.parametrize("pause_seconds", [58, 3600])
def test_a_master_that_was_paused_gives_everyone_their_time_again(driver, agent, framework, silent, pause_seconds):
    driver.agent("a2")
    framework.disconnect()
    driver.advance(1)
    driver.core.set_time(driver.now + pause_seconds)
    driver.advance(59)
    assert state_of(driver) is AgentState.ACTIVE
    assert [each.spec.name for each in driver.views.frameworks()] == ["f"]
    driver.advance(1.1)
    assert (state_of(driver), list(driver.views.frameworks())) == (AgentState.UNREACHABLE, [None])


def test_giving_up_on_many_agents_takes_time_but_is_no_pause(driver):
    for number in range(500):
        driver.agent(f"a{number}")
    driver.restart()
    driver.framework(demand=0)
    driver.advance(59.9)
    for _ in range(7):
        driver.core.set_time(driver.now + 0.9)
        driver.core.run_timers()
    assert driver.views.cluster("").awaited_agents == 0
