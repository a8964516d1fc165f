"""What one token can build up in the master, and what its waiting demand costs the others."""

import dataclasses
import math

import pytest

from evenhand.client import Framework as Client
from evenhand.client import Operator
from evenhand.master import Master
from evenhand.model import (
    Constraint,
    Demand,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    HealthCheck,
    Principal,
    Resources,
    TaskSpec,
    TokenKind,
    calls,
)
from evenhand.model.agent_messages import Launch
from tests.master.driver import ONE_CPU, Framework, task

NOWHERE = [Demand(f"large{number}", Resources.of(cpus=99, mem=1 + number), 1) for number in range(1000)]
NOBODY = [
    Demand(f"picky{number}", ONE_CPU, 1, constraints=[Constraint.parse(f"rack={number}")]) for number in range(1000)
]


@pytest.fixture
def ann(driver):
    driver.token("bob", roles=["eng"], user="bob")
    driver.token("ann", roles=["eng"], user="ann")
    return driver.framework(role="eng", token="ann", demand=0)


def refusal(framework, call):
    error = framework.try_call(call).error
    assert error.code is ErrorCode.OVERLOADED
    return error.message


def subscription(*roles, framework_id=""):
    return calls.Subscribe(FrameworkSpec("f", roles), framework_id, roles)


def test_roles_count_over_all_frameworks_until_they_are_left(driver, ann):
    driver.core.limits.role_levels.for_users = 5
    second = Framework(driver, "ann")
    assert "'ann' would have 6 levels of roles" in refusal(second, subscription("eng/a", "eng/b/c"))
    second.call(subscription("eng/a", "eng/b"))
    refusal(ann, calls.UpdateFramework(FrameworkSpec("f", ["eng/a"])))
    Framework(driver, "bob").call(subscription("eng/a", "eng/b"))
    second.call(calls.Teardown())
    ann.call(calls.UpdateFramework(FrameworkSpec("f", ["eng/a/b/c/d"])))


def test_a_framework_may_return_however_much_its_owner_has(driver, ann):
    driver.restart()
    driver.core.limits.frameworks.for_users = driver.core.limits.role_levels.for_users = 0
    assert "would have 2 frameworks" in refusal(Framework(driver, "ann"), subscription("eng"))
    Framework(driver, "ann").call(subscription("eng", framework_id=ann.id))


def test_subscriptions_that_wait_for_the_store_count_and_those_that_it_refuses_do_not(driver, ann):
    driver.core.limits.frameworks.for_users = 2
    driver.disk_is_stuck = driver.disk_is_full = True
    driver.core.call(Framework(driver, "ann").link, 1, subscription("eng"))
    refusal(Framework(driver, "ann"), subscription("eng"))
    driver.disk_is_stuck = False
    driver.settle()
    driver.disk_is_full = False
    Framework(driver, "ann").call(subscription("eng"))


def test_demand_counts_until_it_is_replaced_or_its_framework_goes(driver, ann):
    driver.core.limits.entries.for_users = 10
    second = driver.framework(role="eng", token="ann", demand=0)
    for _ in range(2):
        ann.call(calls.RequestResources("", NOWHERE[:8]))
    assert "would have 11 demand entries" in refusal(second, calls.RequestResources("", NOWHERE[:3]))
    listing = Demand("listing", ONE_CPU, constraints=[Constraint.parse("rack=" + ",".join(map(str, range(16))))])
    assert "would have 11 demand entries" in refusal(second, calls.RequestResources("", [listing]))
    assert ann.try_call(calls.RequestResources("", [NOWHERE[0]] * 2)).error.code is ErrorCode.INVALID
    refusal(second, calls.RequestResources("", NOWHERE[:3]))
    ann.disconnect()
    second.call(calls.RequestResources("", NOWHERE[:10]))
    second.call(calls.UpdateFramework(FrameworkSpec("f", ["eng/other"]), ["eng/other"]))
    second.call(calls.RequestResources("", NOWHERE[:10]))


def test_tasks_count_until_their_end_is_acknowledged(driver, ann):
    driver.core.limits.tasks.for_users = 2
    agent, first = driver.agent(), ann.launch("first")
    ann.request(1)
    offer_ids = [offer.id for offer in ann.offers()]
    assert "would have 3 tasks" in refusal(ann, calls.Accept(offer_ids, [TaskSpec("wordy", ["echo"] * 16)]))
    agent.update(first, "FINISHED")
    refusal(ann, calls.Accept(offer_ids, [task("a"), task("b")]))
    ann.acknowledge(first, 1)
    ann.call(calls.Accept(offer_ids, [TaskSpec("wordy", ["echo"] * 16)]))


def test_a_long_working_folder_counts_as_further_tasks(driver, ann):
    driver.core.limits.tasks.for_users = 3
    driver.agent()
    ann.request(1)
    offer_ids = [offer.id for offer in ann.offers()]
    assert "would have 4 tasks" in refusal(ann, calls.Accept(offer_ids, [task("deep", cwd="/x" * 2000)]))
    ann.call(calls.Accept(offer_ids, [task(name, cwd="/x" * 500) for name in "abc"]))


def test_only_the_agent_keeps_a_tasks_variables_and_its_whole_command(driver, ann):
    agent, large = driver.agent(), "x" * 100_000
    spec = TaskSpec("t", f"echo {large}", ONE_CPU, env={"A": large}, health=HealthCheck(large))
    ann.request(1)
    ann.accept(ann.offers(), spec)
    assert [each.task for each in agent.inbox if isinstance(each, Launch)] == [spec]
    agent.receive_launches()
    for _ in ("launched", "reported"):
        [record] = driver.core.cluster.tasks.values()
        [group] = driver.core.allocations.groups_on(record.agent)
        assert len(repr((record.launch, group.launches))) < 5000
        assert driver.views.task(record).command == ("/bin/sh", "-c", f"echo {large[:1008]}...")
        driver.restart()
        agent.register(rejoining=True)


async def test_a_real_user_is_told_the_limit_and_keeps_the_demand_that_it_had(tmp_path):
    async with Master(tmp_path, port=0) as master, Operator(master.config) as operator:
        token = await operator.create_token(Principal("ann", TokenKind.USER, ["eng"], "ann"))
        config = dataclasses.replace(master.config, token=token)
        listing = [Constraint.parse("rack=" + ",".join(map(str, range(1000))))]
        entries = [Demand(f"e{number}", ONE_CPU, 1, constraints=listing) for number in range(160)]
        async with Client("f", roles=["eng"], master=config) as framework:
            await framework.request(entries[:1])
            with pytest.raises(EvenhandError, match="'ann' would have 20160 demand entries, and the maximum is 20000"):
                await framework.request(entries)
            assert [role.waiting_tasks for role in await operator.list_roles()] == [1]


@pytest.mark.parametrize("hopeless", [NOWHERE, NOBODY])
def test_demand_that_fits_nowhere_is_not_looked_at_until_an_agent_joins(driver, ann, hopeless, monkeypatch):
    agent = driver.agent()
    ann.call(calls.RequestResources("", [*hopeless, Demand("work", ONE_CPU, 1)]))
    [offer] = ann.offers()
    [launch] = ann.accept([offer], task("t")).launches
    driver.advance(2)
    allocator = driver.core.cluster.allocator
    assert (offer.entries, allocator.next_review, allocator.has_work) == ({"work": 1}, math.inf, False)

    waiting, woken = allocator._ledger.waiting, []
    monkeypatch.setattr(waiting, "wake", woken.append)
    agent.update(launch.launch_id, "FINISHED")
    assert (woken, len(waiting._needing_room)) == ([], 0)
    monkeypatch.undo()
    driver.agent("new", "cpus:99;mem:128", rack="7")
    assert [len(offer.entries) for offer in ann.offers()] == [1]


def test_sizes_that_fit_nowhere_keep_no_large_task_from_its_hold(driver, ann):
    driver.agent()
    driver.framework(role="ops", demand=0).launch("small")
    ann.call(calls.RequestResources("", [*NOWHERE, Demand("whole", Resources.of(cpus=4, mem=128), 1)]))
    driver.advance(60)
    assert [hold.demand.id for hold in driver.views.holds()] == ["whole"]


def test_demand_for_a_busy_agent_is_not_looked_at_when_another_gains_room(driver, ann, monkeypatch):
    busy, other = driver.agent("busy", "cpus:1;mem:128"), driver.framework(role="ops", demand=0)
    there = other.launch("there")
    free = driver.agent("free")
    elsewhere = other.launch("elsewhere")
    ann.request(1, constraints=[Constraint.parse("id=busy")])
    with monkeypatch.context() as patch:
        patch.setattr(driver.core.cluster.allocator._ledger.waiting, "wake", pytest.fail)
        free.update(elsewhere, "FINISHED")
    busy.update(there, "FINISHED")
    assert [offer.agent_id for offer in ann.offers()] == ["busy"]
