"""A health check's verdicts on their way from the agent to the framework."""

import pytest

from evenhand.model import TaskUpdate, calls
from tests.master.events.test_history import read


@pytest.fixture
def running(driver):
    agent, framework = driver.agent(), driver.framework(demand=0)
    launch_id = framework.launch("t")
    agent.update(launch_id, "RUNNING")
    return agent, framework, lambda healthy, **fields: agent.update(launch_id, "RUNNING", healthy=healthy, **fields)


def verdicts(framework):
    return [(update.sequence, update.healthy) for update in framework.take(TaskUpdate)]


def test_each_verdict_is_an_update_and_an_event(driver, running):
    _, framework, judge = running
    judge(True)
    judge(False, message="connection refused")
    framework.call(calls.Reconcile())
    assert verdicts(framework) == [(1, None), (2, True), (3, False), (0, False)]
    events = read(driver, kinds=["task"])
    assert [event.kind for event in events] == ["task.staging", "task.running", "task.healthy", "task.unhealthy"]
    assert events[-1].message == "task 't' is unhealthy on 'a1': connection refused"


def test_only_the_latest_verdict_waits_for_a_framework_that_is_away(driver, running):
    _, framework, judge = running
    framework.disconnect()
    for number in range(100):
        judge(number % 2 == 0)
    assert verdicts(driver.framework(demand=0, framework_id=framework.id)) == [(101, False)]


def test_a_new_master_passes_on_no_old_verdict(driver, running):
    agent, framework, judge = running
    judge(False)
    judge(True)
    driver.restart()
    framework = driver.framework(demand=0, framework_id=framework.id)
    agent.register(rejoining=True)
    assert verdicts(framework) == [(3, True)]
    assert read(driver, kinds=["task"]) == []


def test_an_unreachable_task_has_no_verdict_until_its_agent_is_back(driver, running):
    agent, framework, judge = running
    framework.acknowledge(judge(True).launch_id, 2)
    verdicts(framework)
    agent.disconnect()
    driver.advance(61)
    agent.register(rejoining=True)
    assert verdicts(framework) == [(0, None), (0, True)]
    assert [event.kind for event in read(driver, kinds=["task"])][-2:] == ["task.unreachable", "task.running"]
