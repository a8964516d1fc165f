"""Offers, launches and agents' reports name devices, and the master books exactly those."""

import dataclasses

import pytest

from evenhand.model import Demand, ErrorCode, Resources, RoleChange, TaskSpec, calls
from evenhand.model.agent_messages import KillLaunch, Launch
from tests.master.agents.gpu_scenes import cards, gpu_agent, launch, report_on, size, used
from tests.master.driver import ADMIN, task


@pytest.fixture
def agent(driver):
    return gpu_agent(driver)


@pytest.fixture
def framework(driver):
    return driver.framework(demand=0)


def devices_by_task(driver):
    return {each.update.task_id: each.gpus for each in driver.views.tasks(ADMIN, "", "", "", False) if each}


def test_the_offer_the_result_the_launch_and_the_status_name_the_same_device(driver, agent, framework):
    framework.request(1, size(0.25))
    [offer] = framework.offers()
    [result] = framework.accept([offer], task("t", size(0.25))).launches
    [sent] = agent.take(Launch)
    assert offer.gpus == result.gpus == sent.gpus == devices_by_task(driver)["t"] == {"0": 250}
    assert (used(driver), driver.used["gpus"]) == ([250, 0], 250)


def test_parts_get_default_sizes_and_count_as_parts_against_a_limit(driver, agent, framework):
    driver.operations.update_roles([RoleChange("*", limit={"gpus": 750})])
    framework.request(9, Resources.of(gpus=0.25))
    [offer] = framework.offers()
    results = framework.accept([offer], *(task(name, Resources.of(gpus=0.25)) for name in "abc")).launches
    assert [each.resources for each in results] == [Resources.of(cpus=1, mem=1024, gpus=0.25)] * 3
    assert (used(driver), framework.offers()) == ([750, 0], [])


def test_a_gang_of_parts_names_the_devices_of_each_place(driver, framework):
    agents = [gpu_agent(driver, name, cards(1)) for name in ("a1", "a2")]
    framework.call(calls.RequestResources("", [Demand("g", size(0.5), 4, gang=True)]))
    [offer] = framework.offers()
    assert [offer.gpus, *(place.gpus for place in offer.gang)] == [{"0": 1000}] * 3
    results = framework.accept([offer], *(TaskSpec(name, "true", size(0.5)) for name in "abcd")).launches
    assert [each.gpus for each in results] == [{"0": 500}] * 4
    assert {each.task.env["LOCAL_RANK"] for agent in agents for each in agent.take(Launch)} == {"0"}


def test_a_later_master_books_the_devices_that_are_reported(driver, agent, framework):
    first, _ = launch(framework, "a"), launch(framework, "b", 0.5)
    agent.update(first.launch_id, "FINISHED")
    driver.restart()
    assert [each.gpu for each in next(driver.views.agents()).gpus] == cards(2)
    agent.register(rejoining=True)
    assert used(driver) == [0, 500]
    assert launch(driver.framework(framework_id=framework.id, demand=0), "c").gpus == {"0": 1000}


def test_a_replacement_shares_each_device_with_what_it_replaces(driver, agent, framework):
    old = launch(framework, "old", 0.5)
    launch(framework, "neighbour", 0.5)
    agent.update(old.launch_id, "RUNNING")
    smaller = framework.replace(old.launch_id, "smaller", size(0.25))
    assert (smaller.gpus, used(driver)) == ({"0": 250}, [1000, 0])
    framework.request(1, size(1))
    larger = framework.replace(smaller.launch_id, "larger", size(1), framework.offers())
    assert (larger.gpus, used(driver)) == ({"1": 1000}, [1000, 1000])
    agent.receive_launches()
    driver.restart()
    agent.register(rejoining=True)
    assert used(driver) == [1000, 1000]
    agent.update(old.launch_id, "KILLED")
    assert used(driver) == [750, 1000]
    agent.update(smaller.launch_id, "KILLED")
    assert used(driver) == [500, 1000]


def test_kept_room_stays_on_its_device_and_goes_if_that_has(driver, agent, framework):
    launch(framework, "first")
    kept = launch(framework, "kept", keep_room_seconds=60)
    agent.update(kept.launch_id, "FAILED", time=driver.now)
    driver.restart()
    agent.register(rejoining=True)
    assert used(driver) == [1000, 1000]
    agent.spec = dataclasses.replace(agent.spec, gpus=[cards(3)[0], cards(3)[2]])
    agent.register(rejoining=True)
    assert used(driver) == [1000, 0]


def test_a_stray_holds_its_device_until_it_has_ended(driver, agent, framework):
    stray = launch(framework, "t").launch_id
    report_on(agent, stray, {"1": 1000})
    reports, agent.tasks = agent.tasks, {}
    agent.register(rejoining=True)
    agent.tasks = reports
    agent.register(rejoining=True)
    assert ([each.launch_id for each in agent.take(KillLaunch)], used(driver)) == ([stray], [0, 1000])
    agent.update(stray, "KILLED")
    assert used(driver) == [0, 0]


def test_the_agents_word_on_devices_overrides_the_masters(driver, agent, framework):
    whole, part = launch(framework, "whole"), launch(framework, "part", 0.5)
    report_on(agent, whole.launch_id, {"1": 1000})
    report_on(agent, part.launch_id, {"0": 500})
    agent.register(rejoining=True)
    assert (used(driver), devices_by_task(driver)) == ([500, 1000], {"whole": {"1": 1000}, "part": {"0": 500}})


def test_an_agent_that_lists_no_devices_gets_no_part_and_no_names_until_it_is_upgraded(driver, framework):
    agent = driver.agent("a1", "cpus:8;mem:8192;gpus:2;gpus(ml):1")
    framework.request(1, size(0.5))
    assert framework.offers() == []
    framework.request(1, size(1))
    [offer] = framework.offers()
    [result] = framework.accept([offer], task("t", size(1))).launches
    assert offer.gpus == result.gpus == devices_by_task(driver)["t"] == {}
    new = framework.replace(result.launch_id, "u", size(1))
    assert (new.error, new.gpus, driver.used["gpus"]) == (None, {}, 1000)
    for gpu_id in "012":
        # Its own choice took no notice of the reservation, whichever device that is on now.
        agent.spec = dataclasses.replace(agent.spec, gpus=cards(3))
        for each in (result, new):
            report_on(agent, each.launch_id, {gpu_id: 1000})
        agent.register(rejoining=True)
        assert used(driver) == [1000 * (each == gpu_id) for each in "012"]


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize(
    ("gpus", "words"),
    [
        ({"0": 750}, "GPU '0' is overbooked: its tasks would hold 1.5 of it"),
        ({"7": 750}, "the agent lists no GPU '7'"),
        ({}, "must name the devices that its 0.75 gpus are on"),
        ({"0": 250, "1": 500}, "must name the devices"),
        ({"0": -250, "1": 1000}, "must name the devices"),
    ],
)
def test_a_report_of_impossible_devices_is_refused(driver, agent, framework, is_known, gpus, words):
    launch(framework, "a", 0.75)
    report_on(agent, launch(framework, "b", 0.75).launch_id, gpus)
    if not is_known:
        driver.restart()
    agent.register(rejoining=True)
    error = agent.refusal()
    assert (error.code, error.field) == (ErrorCode.INVALID, "tasks[1].launch.gpus")
    assert words in error.message
    assert used(driver) == [750 * is_known] * 2
