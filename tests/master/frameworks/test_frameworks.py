import pytest

from evenhand.model import ErrorCode, FrameworkSpec, Rescinded, TaskReason, calls
from evenhand.model.agent_messages import KillLaunch
from evenhand.model.events import Closed
from tests.master.driver import ADMIN, Framework, task


def test_the_first_call_must_be_subscribe_and_only_the_first(driver):
    assert Framework(driver).try_call(calls.Revive()).error.code is ErrorCode.NOT_SUBSCRIBED
    assert driver.framework().try_call(calls.Subscribe(FrameworkSpec("f"))).error.code is ErrorCode.CONFLICT


def test_a_refused_subscription_leaves_nothing_behind(driver):
    error = Framework(driver).try_call(calls.Subscribe(FrameworkSpec("f", ["a"]), "", ["b"])).error
    assert error.field == "suppressed_roles[0]"
    assert list(driver.views.frameworks()) == list(driver.core.cluster.allocator.roles()) == []


@pytest.mark.parametrize(("options", "timeout"), [({}, 60), ({"failover_seconds": 5}, 5)])
def test_tasks_outlive_the_stream_for_the_failover_timeout(driver, options, timeout):
    agent, framework = driver.agent(), driver.framework(demand=0, **options)
    launch_id = framework.launch("t")
    framework.disconnect()
    driver.advance(timeout - 0.1)
    assert agent.take(KillLaunch) == []
    driver.advance(0.2)
    assert agent.take(KillLaunch) == [KillLaunch(launch_id, 5, TaskReason.FRAMEWORK_REMOVED)]
    assert driver.used["cpus"] == 1000

    agent.update(launch_id, "KILLED")
    assert driver.used == driver.core.cluster.frameworks == driver.core.cluster.tasks == {}
    error = Framework(driver).try_call(calls.Subscribe(FrameworkSpec("f"), framework.id)).error
    assert error.code is ErrorCode.REMOVED
    assert f"failover timeout of {timeout} s" in error.message


def test_a_framework_that_returns_keeps_its_tasks_but_not_its_demand(driver):
    agent, framework = driver.agent(), driver.framework(demand=0)
    framework.launch("t")
    framework.request(2)
    framework.disconnect()
    assert driver.views.cluster("").offers == 0
    driver.advance(59)
    successor = driver.framework(framework_id=framework.id)
    assert [offer.entries for offer in successor.offers()] == [{}]
    driver.advance(600)
    assert agent.take(KillLaunch) == []
    successor.call(calls.Reconcile())
    assert successor.states() == [("t", "STAGING")]


def test_the_new_stream_fences_the_old(driver):
    driver.agent()
    old = driver.framework()
    offers = old.offers()
    new = driver.framework(framework_id=old.id)
    assert [event.error.code for event in old.take(Closed)] == [ErrorCode.REPLACED]

    for call in (calls.Accept([offers[0].id], [task("t")]), calls.Subscribe(FrameworkSpec("f"), old.id)):
        driver.core.call(old.link, 9, call)
    old.disconnect()
    driver.advance(0.1)
    assert old.inbox == []
    assert driver.used == {}
    assert new.accept(offers, task("t")).launches[0].error.code is ErrorCode.OFFER_GONE
    assert len(new.offers()) == 1


@pytest.mark.parametrize("by_operator", [False, True])
def test_a_teardown_kills_the_tasks_and_frees_the_offers(driver, by_operator):
    agent, framework = driver.agent(), driver.framework(demand=0)
    launch_id = framework.launch("t")
    framework.request(3)
    other = driver.framework("other")
    other.decline(other.offers())
    if by_operator:
        driver.operations.teardown_framework(ADMIN, "f")
    else:
        framework.call(calls.Teardown())
    assert [event.error.code for event in framework.take(Closed)] == [ErrorCode.REMOVED]
    assert [order.launch_id for order in agent.take(KillLaunch)] == [launch_id]
    driver.advance(0.1)
    assert [offer.resources.amount("cpus") for offer in other.offers()] == [3]
    assert [each.spec.name for each in driver.views.frameworks() if each] == ["other"]


def test_leaving_a_role_rescinds_its_offers_and_keeps_its_tasks_charged(driver):
    driver.agent()
    framework = driver.framework(role="old")
    framework.accept(framework.offers(), task("t"), seconds=0)
    [offer] = framework.offers()
    framework.call(calls.UpdateFramework(FrameworkSpec("renamed", ["new"])))
    assert [event.offer_id for event in framework.take(Rescinded)] == [offer.id]
    driver.advance(0.1)
    assert [offer.role for offer in framework.offers()] == ["new"]
    assert driver.role("old").used["cpus"] == 1000


def test_suppression_and_filters_are_lifted_separately(driver):
    driver.agent()
    framework = driver.framework()

    def offered_after(*lifts):
        for call in (calls.Suppress(), *lifts):
            framework.call(call)
        driver.advance(2)
        offers = framework.offers()
        framework.decline(offers, 3600)
        return bool(offers)

    assert offered_after()
    assert not offered_after(calls.Unsuppress())
    assert offered_after(calls.Revive())
    assert not offered_after(calls.ClearFilters())
    assert offered_after(calls.Unsuppress())


def test_a_scheduler_that_missed_its_replacement_cannot_take_the_framework_back(driver):
    def subscribe(framework_id, instance, reconnecting):
        return Framework(driver).try_call(calls.Subscribe(FrameworkSpec("f"), framework_id, (), instance, reconnecting))

    framework_id = subscribe("", "old", False).framework_id
    assert subscribe(framework_id, "old", True).error is None
    assert subscribe(framework_id, "new", False).error is None
    successor = driver.views.find_framework(ADMIN, "f").link
    assert subscribe(framework_id, "old", True).error.code is ErrorCode.REPLACED
    assert not successor.closed
