"""GPUs that an operator disables, or that their agent has lost."""

import dataclasses

import pytest

from evenhand.master.core.agents import gpus as gpus_module
from evenhand.master.core.stored import DISABLED_GPUS
from evenhand.master.core.stored.restoring import restorable
from evenhand.model import (
    Constraint,
    Demand,
    ErrorCode,
    EvenhandError,
    Gpu,
    Rescinded,
    Resources,
    TaskState,
    TaskUpdate,
    Waiting,
    calls,
)
from evenhand.model.agent_messages import Condition, KillLaunch, Leave, Rejoin
from tests.master.agents.gpu_scenes import cards, gpu_agent, gpu_events, launch, size, states, statuses, used


@pytest.fixture
def agent(driver):
    return gpu_agent(driver)


@pytest.fixture
def framework(driver):
    return driver.framework(demand=0)


def offered(framework):
    return {gpu_id for offer in framework.offers() for gpu_id in offer.gpus}


def test_a_disabled_gpu_keeps_its_task_and_takes_no_other_until_it_is_enabled(driver, agent, framework):
    running = launch(framework, "t", 0.5)
    driver.operations.disable_gpus("a1", ["GPU-T4-0"], "ECC errors", "boss")
    assert (states(driver), used(driver), agent.take(KillLaunch)) == (["disabled", "active"], [500, 0], [])
    refusal = framework.replace(running.launch_id, "u", size(0.5)).error
    assert (refusal.code, "GPU 0, which is out of service" in refusal.message) == (ErrorCode.DOES_NOT_FIT, True)
    assert framework.take(TaskUpdate)[-1].state is TaskState.DROPPED
    launch(framework, "whole")
    framework.request(1, size(0.5))
    assert offered(framework) == set()
    driver.operations.enable_gpus("a1", ["0", "1"], "boss")
    assert offered(framework) == {"0"}
    assert [
        (each.kind, each.actor, each.details["gpu"], each.details.get("reason")) for each in gpu_events(driver)
    ] == [
        ("agent.gpu_disabled", "boss", "0", "ECC errors"),
        ("agent.gpu_enabled", "boss", "0", None),
    ]
    assert not any(key.startswith(DISABLED_GPUS) for key in driver.records)


def test_only_the_offers_that_hold_it_are_rescinded(driver, agent):
    holders = [driver.framework(name, demand=0) for name in "fg"]
    for each in holders:
        each.request(1, size(1))
    assert [offered(each) for each in holders] == [{"0"}, {"1"}]
    driver.operations.disable_gpus("a1", ["1"])
    assert [len(each.take(Rescinded)) for each in holders] == [0, 1]


@pytest.mark.parametrize("agent_id", ["a1", "a2"])
def test_a_gangs_offer_is_rescinded_whichever_place_holds_it(driver, framework, agent_id):
    for name in ("a1", "a2"):
        gpu_agent(driver, name, cards(1))
    framework.call(calls.RequestResources("", [Demand("g", size(1), 2, gang=True)]))
    [offer] = framework.offers()
    driver.operations.disable_gpus(agent_id, ["0"])
    assert ([each.offer_id for each in framework.take(Rescinded)], framework.offers()) == ([offer.id], [])


def restart(driver, agent):
    driver.restart()


def restore(driver, agent):
    driver.records = restorable(driver.records, driver.now)
    driver.restart()


def shut_down(driver, agent):
    driver.core.report(agent.link, Leave())
    driver.settle()
    restore(driver, agent)


def time_out(driver, agent):
    driver.framework("keeps the clock going", demand=0)
    agent.disconnect()
    driver.advance(1000)


@pytest.mark.parametrize("upset", [restart, restore, shut_down, time_out])
def test_it_is_remembered_by_its_uuid(driver, agent, upset):
    driver.operations.disable_gpus("a1", ["0"], "ECC errors")
    upset(driver, agent)
    first, second = cards(2)
    renumbered = [dataclasses.replace(second, id="0"), dataclasses.replace(first, id="1")]
    agent.spec = dataclasses.replace(agent.spec, gpus=renumbered)
    agent.register()
    assert ([each.reason for each in statuses(driver)], offered(driver.framework())) == (["", "ECC errors"], {"0"})


def test_the_id_stands_in_for_a_missing_uuid_and_a_new_card_is_in_service(driver, agent):
    driver.operations.disable_gpus("a1", ["1"])
    for gpus, state in (([Gpu("0"), Gpu("1")], "disabled"), (cards(2, "L4"), "active"), (cards(2), "disabled")):
        agent.spec = dataclasses.replace(agent.spec, gpus=gpus)
        agent.register()
        assert states(driver) == ["active", state]


def test_one_that_is_not_listed_now_can_be_enabled(driver, agent):
    driver.operations.disable_gpus("a1", ["1"])
    gpu_agent(driver, gpus=cards(1))
    driver.operations.enable_gpus("a1", ["GPU-T4-1"])
    agent.register()
    assert states(driver) == ["active", "active"]


def test_removing_the_agent_forgets_it(driver, agent):
    driver.operations.disable_gpus("a1", ["1"])
    driver.operations.remove_agent("a1")
    assert DISABLED_GPUS + "a1" not in driver.records
    agent.register()
    assert states(driver) == ["active", "active"]


def test_only_so_many_absent_agents_are_remembered(driver, monkeypatch):
    monkeypatch.setattr(gpus_module, "_MOST_ABSENT", 2)
    for name in ("a1", "a2", "a3"):
        agent = gpu_agent(driver, name)
        driver.operations.disable_gpus(name, ["0"])
        driver.core.report(agent.link, Leave())
        driver.settle()
    assert [key.removeprefix(DISABLED_GPUS) for key in driver.records if key.startswith(DISABLED_GPUS)] == ["a2", "a3"]


def test_a_lost_gpu_is_out_of_service_while_it_is_reported(driver, agent):
    framework = driver.framework(demand=0)
    framework.request(2, size(1))
    assert offered(framework) == {"0", "1"}
    for _ in range(2):
        driver.core.report(agent.link, Condition("", {"1": "GPU is lost:\n\x1bXid 79", "9": "no such device"}))
    assert (len(framework.take(Rescinded)), offered(framework)) == (1, {"0"})
    assert driver.operations.enable_gpus("a1", ["1"]).gpus[1].reason == "GPU is lost: Xid 79"
    agent.register(rejoining=True, lost_gpus={"1": ""})
    assert (states(driver), offered(framework)) == (["active", "lost"], {"0"})
    driver.core.report(agent.link, Condition(""))
    assert (states(driver), offered(framework)) == (["active", "active"], {"1"})
    assert [each.message for each in gpu_events(driver)] == [
        "GPU 1 of agent 'a1' is lost: GPU is lost: Xid 79",
        "GPU 1 of agent 'a1' answers again",
    ]


def test_a_failing_driver_is_told_once_and_leaves_the_agent_in_service(driver, framework):
    agent = gpu_agent(driver, gpus=[])
    driver.core.report(agent.link, Condition("", {}, "NVML:\n\x1bmismatch"))
    agent.register(rejoining=True, gpu_failure="NVML: mismatch")
    status = driver.views.agent(driver.views.find_agent("a1"))
    assert (status.state.value, status.gpu_failure) == ("active", "NVML: mismatch")
    launch(framework, "cpu work", 0)
    agent.register(rejoining=True)
    assert not driver.views.agent(driver.views.find_agent("a1")).gpu_failure
    assert [(each.kind, each.details.get("reason")) for each in gpu_events(driver)] == [
        ("agent.gpu_driver_failed", "NVML: mismatch"),
        ("agent.gpu_driver_recovered", None),
    ]


@pytest.mark.parametrize(
    ("demand", "is_blamed"),
    [
        (Demand("d", size(1), 1), True),
        (Demand("d", size(1), 2, gang=True), True),
        (Demand("d", size(1), 1, constraints=[Constraint.parse("gpu_model=T4")]), True),
        (Demand("d", size(1), 1, constraints=[Constraint.parse("rack=a")]), False),
        (Demand("d", size(0) + Resources.of(cpus=99), 1), False),
    ],
)
def test_demand_that_lacks_gpus_is_told_of_a_failing_driver_while_it_fails(driver, framework, demand, is_blamed):
    def is_told():
        driver.advance(10)
        return ["driver of agent a1 fails: mismatch" in each.summary for each in framework.take(Waiting)]

    agent = gpu_agent(driver, gpus=[])
    framework.call(calls.RequestResources("", [demand]))
    assert is_told() == [False]
    driver.core.report(agent.link, Condition("", {}, "mismatch"))
    assert is_told() == [True] * is_blamed
    driver.core.report(agent.link, Condition(""))
    assert is_told() == [False] * is_blamed


def test_an_agent_that_says_it_will_register_again_is_missed_only_if_it_does_not(driver, agent, framework):
    framework.request(1, size(1))
    assert offered(framework)
    driver.core.take_events_to_log()
    driver.core.report(agent.link, Rejoin())
    assert agent.link.closed and not offered(framework)
    driver.advance(driver.core.cluster.settings.agent_timeout_seconds + 1)
    kinds = [each.kind for each in driver.core.take_events_to_log() if each.kind.startswith("agent.")]
    assert kinds == ["agent.unreachable"]


def test_a_lost_gpu_that_is_disabled_stays_so_when_it_answers_again(driver, agent):
    driver.core.report(agent.link, Condition("", {"1": "Xid 79"}))
    assert driver.operations.disable_gpus("a1", ["1"], "ticket 7").gpus[1].reason == "ticket 7; also lost: Xid 79"
    driver.core.report(agent.link, Condition(""))
    assert states(driver) == ["active", "disabled"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("a1", ["0", "2"]), "agent a1 has no GPU '2': its GPUs are 0, 1"),
        (("a1", [""]), "has no GPU ''"),
        (("a1", []), "must name from 1"),
        (("a1", ["0"], "two\nlines"), "cannot be printed"),
        (("plain", ["0"]), "it has none"),
        (("old", ["0"]), "upgrade Evenhand there, or drain it"),
        (("nobody", ["0"]), "there is no agent"),
    ],
)
def test_a_bad_request_changes_nothing(driver, agent, arguments, words):
    driver.agent("plain"), driver.agent("old", "cpus:1;gpus:1")
    with pytest.raises(EvenhandError, match=words):
        driver.operations.disable_gpus(*arguments)
    assert states(driver) == ["active", "active"]


def test_a_full_disk_changes_nothing(driver, agent):
    driver.operations.disable_gpus("a1", ["0"])
    driver.disk_is_full = True
    for change, gpu_id in ((driver.operations.enable_gpus, "0"), (driver.operations.disable_gpus, "1")):
        with pytest.raises(EvenhandError, match="the disk is full"):
            change("a1", [gpu_id])
    assert states(driver) == ["disabled", "active"]
