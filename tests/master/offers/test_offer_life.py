"""Expiry, early rescind and back-off: no framework can hoard, spin the master or starve another."""

import pytest

from evenhand.master.core.stored.usage import SAVE_EVERY_SECONDS
from evenhand.model import ErrorCode, FrameworkSpec, Rescinded, Resources, RoleChange, calls, parse_amounts
from tests.master.driver import Driver, task

TICK = 0.01


def wait_for_offers(driver, framework, most=300, tick=TICK):
    """The offers, and how long they took to come."""
    start = driver.now
    while not (offers := framework.offers()):
        assert driver.now - start < most, "no offer came"
        driver.advance(tick)
    return offers, driver.now - start


def wait_for_rescind(driver, framework):
    start = driver.now
    while not framework.take(Rescinded):
        driver.advance(0.05)
    return driver.now - start


@pytest.mark.parametrize("timeout", [30, 1])
def test_an_offer_expires(timeout):
    driver = Driver() if timeout == 30 else Driver(offer_timeout_seconds=timeout)
    driver.agent()
    framework = driver.framework()
    [offer] = framework.offers()
    driver.advance(timeout - TICK)
    assert framework.take(Rescinded) == []
    driver.advance(2 * TICK)
    assert framework.take(Rescinded) == [Rescinded(offer.id, f"not answered within {timeout} s")]


def test_an_idle_master_wakes_only_to_store_what_running_tasks_use(driver):
    agent, framework = driver.agent(), driver.framework(demand=0)
    launch_id = framework.launch("t")
    framework.acknowledge(launch_id, agent.update(launch_id, "RUNNING").sequence)
    driver.advance(60)
    assert driver.core.next_wake == pytest.approx(driver.now - 60 + SAVE_EVERY_SECONDS, abs=1)
    framework.acknowledge(launch_id, agent.update(launch_id, "FINISHED").sequence)
    driver.advance(SAVE_EVERY_SECONDS)
    assert driver.core.next_wake == float("inf")


def test_a_framework_sits_on_its_offers(driver):
    agent = driver.agent(resources="cpus:16;mem:16384")
    hoarder = driver.framework("A")
    hoarder.accept(hoarder.offers(), task("old", Resources.of(cpus=9, mem=1024)), seconds=0)
    kept = hoarder.offers()
    other = driver.framework("B", demand=1)

    offers, waited = wait_for_offers(driver, other)
    assert waited == pytest.approx(2, abs=2 * TICK)
    assert [each.offer_id for each in hoarder.take(Rescinded)] == [kept[0].id]
    assert hoarder.offers() == []
    other.accept(offers, task("new"))
    assert hoarder.accept(kept, task("late")).launches[0].error.code is ErrorCode.OFFER_GONE
    agent.receive_launches()
    assert [each.launch.task.id for each in agent.tasks.values()] == ["old", "new"]
    assert driver.used["cpus"] == 10_000


def test_a_classic_framework_gets_a_hoarded_agent_at_its_expiry(driver):
    driver.agent()
    hoarder = driver.framework("A")
    other = driver.framework("B")
    assert hoarder.offers()
    assert wait_for_offers(driver, other, tick=0.5)[1] == pytest.approx(30)


def test_demand_that_comes_late_takes_an_overdue_offer_soon(driver):
    driver.agent()
    driver.framework("hoarder")
    driver.advance(10)
    assert wait_for_offers(driver, driver.framework("B", demand=1))[1] <= 0.25 + TICK


def test_only_offers_that_are_needed_go_early(driver):
    for number in range(5):
        driver.agent(f"a{number}")
    hoarder = driver.framework("hoarder")
    other = driver.framework("B", demand=6)
    driver.advance(2.5)
    assert len(hoarder.take(Rescinded)) == 2
    assert sum(offer.entries["work"] for offer in other.offers()) == 6


@pytest.mark.parametrize("obstacle", ["too large", "limit", "suppressed"])
def test_no_offer_goes_early_for_demand_that_would_not_be_served(driver, obstacle):
    driver.operations.update_roles([RoleChange("none", limit={"cpus": 0})])
    driver.agent()
    hoarder = driver.framework("hoarder")
    other = driver.framework("B", "none" if obstacle == "limit" else "b", demand=0)
    other.request(1, Resources.of(cpus=5 if obstacle == "too large" else 1))
    if obstacle == "suppressed":
        other.call(calls.Suppress())
    driver.advance(29)
    assert hoarder.take(Rescinded) == []


def test_an_offer_that_fills_a_shared_limit_goes_early(driver):
    driver.operations.update_roles([RoleChange("eng", limit=parse_amounts("cpus:2"))])
    driver.agent(resources="cpus:8;mem:8192"), driver.agent("a2")
    driver.framework("hoarder", "eng/a")
    assert wait_for_offers(driver, driver.framework("B", "eng/b", demand=1))[1] < 2.1


def test_two_slow_frameworks_do_not_rescind_each_other_for_ever(driver):
    driver.agent(resources="cpus:1;mem:128")
    frameworks = [driver.framework(name, demand=1) for name in "AB"]
    allowances = []
    for turn in range(6):
        holder = frameworks[turn % 2]
        wait_for_offers(driver, holder)
        allowances.append(round(wait_for_rescind(driver, holder)))
    assert allowances == [2, 2, 4, 4, 8, 8]


def test_a_framework_that_keeps_declining_an_agent_waits_longer_each_time(driver):
    driver.agent()
    framework = driver.framework()
    offers, waits = framework.offers(), []
    for _ in range(9):
        framework.decline(offers, 0)
        framework.call(calls.Revive())
        offers, waited = wait_for_offers(driver, framework)
        waits.append(waited)
    assert waits == pytest.approx([0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5], abs=1.5 * TICK)

    framework.accept(offers, task("t"), seconds=0)
    framework.decline(framework.offers(), 0)
    assert wait_for_offers(driver, framework)[1] == pytest.approx(0.05, abs=1.5 * TICK)


def test_declining_with_a_filter_never_delays_a_revive_for_long(driver):
    driver.agent()
    framework = driver.framework()
    for _ in range(10):
        framework.decline(wait_for_offers(driver, framework, tick=0.5)[0])
    framework.call(calls.Revive())
    assert wait_for_offers(driver, framework)[1] < 0.07


def test_declined_and_freed_resources_are_offered_at_once(driver):
    agent = driver.agent(resources="cpus:1;mem:128")
    first, second, third = (driver.framework(name) for name in "ABC")
    first.decline(first.offers())
    launch_id = second.accept(second.offers(), task("t")).launches[0].launch_id
    agent.update(launch_id, "FINISHED")
    assert len(third.offers()) == 1


def test_leaving_a_role_is_no_way_round_the_back_off(driver):
    driver.agent()
    framework = driver.framework(role="a")
    framework.offers()
    framework.call(calls.UpdateFramework(FrameworkSpec("f", ["b"])))
    assert len(framework.take(Rescinded)) == 1
    assert framework.offers() == []


def test_a_silent_framework_waits_longer_for_any_offer_until_it_answers():
    driver = Driver(offer_timeout_seconds=10)
    driver.agent("a1"), driver.agent("a2")
    framework, pauses = driver.framework(demand=8), []
    framework.offers()
    for attempt in range(9):
        driver.advance(10)
        framework.call(calls.Revive())
        framework.request(8, entry=f"fresh-{attempt}")
        offers, waited = wait_for_offers(driver, framework, tick=0.25)
        pauses.append(waited)
    assert pauses == [1, 2, 4, 8, 16, 32, 64, 120, 120]

    framework.accept(offers[:1], task("t"))
    driver.advance(10)
    framework.offers()
    assert wait_for_offers(driver, framework, tick=0.25)[1] == 1


def busy_framework_on_a_nearly_full_agent(driver):
    driver.agent(resources="cpus:9;mem:9000")
    busy = driver.framework("busy")
    busy.accept(busy.offers(), task("old", Resources.of(cpus=8, mem=8000)), seconds=1)
    return busy


@pytest.mark.parametrize("refuse_seconds", [0, 5])
@pytest.mark.parametrize("answer_seconds", [0.001, 0.5, 1.9])
def test_idle_frameworks_cannot_starve_a_busy_one(driver, refuse_seconds, answer_seconds):
    busy = busy_framework_on_a_nearly_full_agent(driver)
    idlers = [driver.framework(f"idle-{number}") for number in range(50)]
    busy.request(1, Resources.of(cpus=1))
    turns = 0
    while not busy.offers():
        turns += 1
        assert turns <= len(idlers)
        driver.advance(answer_seconds)
        for idler, offers in [(idler, idler.offers()) for idler in idlers]:
            idler.decline(offers, refuse_seconds)
    assert turns == len(idlers)


def test_silent_frameworks_cannot_starve_a_busy_one(driver):
    busy = busy_framework_on_a_nearly_full_agent(driver)
    for number in range(50):
        driver.framework(f"silent-{number}")
    busy.request(1, Resources.of(cpus=1))
    assert wait_for_offers(driver, busy, tick=0.5)[1] <= 50 * 2 + 0.5


def test_a_prompt_decliner_is_not_kept_waiting_by_a_hoarder(driver):
    driver.agent()
    prompt = driver.framework("prompt")
    driver.framework("hoarder")
    prompt.decline(prompt.offers(), 0)
    prompt.request(1)
    assert wait_for_offers(driver, prompt)[1] <= 2.25 + TICK


def test_what_a_task_frees_is_not_kept_back_because_a_hoarder_has_the_rest(driver):
    agent, prompt = driver.agent(), driver.framework("prompt")
    launch_id = prompt.accept(prompt.offers(), task("t"), seconds=0).launches[0].launch_id
    hoarder = driver.framework("hoarder")
    prompt.decline(prompt.offers(), 0)
    hoarder.call(calls.Suppress())
    driver.advance(1)
    agent.update(launch_id, "FINISHED")
    assert [offer.resources.amount("cpus") for offer in prompt.offers()] == [1]


def test_a_small_offer_to_another_does_not_prolong_the_wait_for_a_roomy_agent(driver):
    driver.agent(resources="cpus:64;mem:65536")
    decliner = driver.framework("decliner")
    driver.framework("slow", demand=1)
    decliner.decline(decliner.offers(), 0)
    assert wait_for_offers(driver, decliner)[1] < 0.07


def test_an_offer_whose_expiry_is_due_can_still_be_pooled_with_a_fresh_one(driver):
    driver.agent(resources="cpus:2;mem:256")
    slow = driver.framework("slow", demand=2)
    impatient = driver.framework("impatient", demand=1)
    driver.advance(2.5)
    impatient.call(calls.Teardown())
    slow.offers()
    slow.request(1)
    old, _ = wait_for_offers(driver, slow)
    driver.advance(29)
    slow.request(2)
    fresh = slow.offers()
    driver.core.set_time(driver.now + 1.1)
    assert slow.accept(fresh + old, task("t")).launches[0].error is None


def test_thousands_of_offers_expire_a_few_hundred_at_a_time(driver):
    for number in range(1200):
        driver.agent(f"a{number}")
    framework = driver.framework()
    driver.core.set_time(driver.now + 31)
    driver.core.run_timers()
    assert driver.views.cluster("").offers == 700
    driver.advance(0.001)
    assert len(framework.take(Rescinded)) == 1200
