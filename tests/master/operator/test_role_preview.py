"""What a dry run of a change of roles says."""

import asyncio
import gc

import pytest

from evenhand.allocator.budget import finished
from evenhand.allocator.explain import preview as previewing
from evenhand.client import Operator
from evenhand.model import DemandEffect, EvenhandError, Resources, RoleChange, RolesPreview, parse_amounts
from tests.master.driver import task
from tests.master.random_clusters import RandomCluster


def limit(role, text):
    return RoleChange(role, limit=parse_amounts(text))


def guarantee(role, text):
    return RoleChange(role, guarantee=parse_amounts(text))


def preview(driver, *changes, **options):
    return finished(driver.core.operations.preview_roles(changes, **options))


def effects(found):
    return [(each.framework_name, each.effect.name, each.tasks) for each in (*found.starting, *found.stopping)]


def fill(driver, role="other", tasks=4, **options):
    framework = driver.framework(role, role, demand=0)
    return [framework.launch(f"t{number}", **options) for number in range(tasks)]


def test_rivals_share_new_headroom(driver):
    driver.agent(resources="cpus:16;mem:16Gi")
    driver.operations.update_roles([limit("eng", "cpus:0")])
    driver.framework("web", "eng/web", demand=9), driver.framework("ci", "eng/ci", demand=9)
    found = preview(driver, limit("eng", "cpus:6"), RoleChange("eng/web", weight=2))
    assert effects(found) == [("web", "OFFERED", 4), ("ci", "OFFERED", 2)]
    assert found.starting[1].summary == (
        "Framework 'ci' in role eng/ci would be offered room for 2 tasks of 1 cpu and 128Mi mem; "
        "then role eng is at its limit (6 of 6 cpus)."
    )


def test_on_a_full_cluster_it_counts_the_waiting_tasks_that_a_limit_would_deny_or_allow(driver):
    driver.agent()
    fill(driver)
    for name, count in (("small", 2), ("large", 10**9), ("equal", 10**9)):
        driver.framework(name, "eng", demand=count)
    denied = 10**9 - 4
    assert effects(preview(driver, limit("eng", "cpus:10"))) == [
        ("large", "BLOCKED", denied),
        ("equal", "BLOCKED", denied),
    ]
    summary = preview(driver, limit("eng", "cpus:10")).stopping[0].summary
    assert summary.endswith("even if room came free: by then role eng is at its limit (10 of 10 cpus).")
    driver.operations.update_roles([limit("eng", "cpus:10")])
    assert effects(preview(driver, limit("eng", "cpus:12"))) == [("large", "UNBLOCKED", 1), ("equal", "UNBLOCKED", 1)]


def test_a_guarantee_blocks_demand_that_waited_only_for_room_but_not_what_could_never_run(driver):
    driver.agent()
    fill(driver)
    driver.framework("waits", "eng", demand=2)
    driver.framework("huge", "eng", demand=0).request(1, Resources.of(cpus=99))
    [blocked] = preview(driver, guarantee("ops", "cpus:2")).stopping
    assert (blocked.framework_name, blocked.effect, blocked.tasks) == ("waits", DemandEffect.BLOCKED, 2)
    assert [(each.kind.name, each.role, each.remedy) for each in blocked.reasons] == [("GUARANTEE", "ops", "")]


def test_a_classic_framework_loses_only_what_is_not_offered_again(driver):
    driver.agent("a1"), driver.agent("a2")
    newest = driver.framework("classic", "eng").offers()[-1]
    found = preview(driver, limit("eng", "cpus:5"))
    assert [each.offer for each in found.rescinded] == [newest]
    assert [(each.effect, each.demand, each.amounts) for each in found.stopping] == [
        (DemandEffect.LOSES_OFFERS, None, {"cpus": 3000})
    ]


def test_a_guarantee_names_the_tasks_that_it_would_evict(driver):
    driver.agent()
    launches = fill(driver, preemptible=True)
    driver.framework("owed", "eng", demand=3)
    found = preview(driver, guarantee("eng", "cpus:2"))
    assert [each.update.launch_id for each in found.evicted] == launches[2:]
    assert effects(found) == [("owed", "OFFERED_AFTER_EVICTION", 2)]


def test_it_answers_for_its_first_moment_although_offers_and_frameworks_go_meanwhile(driver):
    driver.agent()
    framework = driver.framework("gone", "eng", demand=2)
    steps = driver.core.operations.preview_roles([limit("eng", "cpus:0")])
    next(steps)
    framework.accept(offers := framework.offers(), task("t"))
    driver.operations.remove_agent("a1", force=True)
    framework.disconnect()
    driver.advance(1000)
    found = finished(steps)
    assert ([each.offer for each in found.rescinded], effects(found)) == (offers, [("gone", "LOSES_OFFERS", 2)])


def test_after_a_restart_it_counts_tasks_whose_framework_is_away_and_knows_that_agents_are_awaited(driver):
    agent, _ = driver.agent("a1"), driver.agent("a2")
    launches = fill(driver, preemptible=True)
    agent.receive_launches()
    driver.restart()
    agent.register(rejoining=True)
    driver.framework("owed", "eng", demand=1)
    [blocked] = preview(driver, limit("eng", "cpus:8")).stopping
    assert "the master awaits 1 agent" in blocked.summary
    driver.operations.remove_agent("a2", force=True)
    assert [each.update.launch_id for each in preview(driver, guarantee("eng", "cpus:1")).evicted] == launches[3:]


def test_each_list_is_bounded(driver):
    for number in range(103):
        driver.agent(f"a{number}", "cpus:1;mem:128")
        driver.framework(f"f{number}", "eng", demand=1)
    found = preview(driver, limit("eng", "cpus:0"))
    assert (len(found.rescinded), found.more_rescinded, len(found.stopping), found.more_stopping) == (100, 3, 100, 3)


def test_endless_demand_is_cut_short(driver, monkeypatch):
    monkeypatch.setattr(previewing, "_MOST_CYCLE_STEPS", 5)
    driver.agent()
    driver.operations.update_roles([limit("eng", "cpus:0")])
    driver.framework(role="eng", demand=0).request(None, Resources.of(cpus=0.001))
    assert preview(driver, limit("eng", "cpus:4")).cut_short


def test_it_leaves_no_cycles_for_the_collector_wherever_it_is_given_up():
    clusters = [RandomCluster(seed) for seed in range(12)]
    gc.collect()
    gc.disable()
    try:
        for cluster in clusters:
            for taken in (2, 5, 8, 12, 10**6):
                steps = cluster.driver.core.operations.preview_roles(
                    [guarantee("b", "cpus:5")], replace_all=True, force=True
                )
                for _ in zip(range(taken), steps, strict=False):
                    pass
                steps.close()
        assert gc.collect() == 0
    finally:
        gc.enable()


async def test_through_the_client_it_is_refused_like_the_change_and_stores_nothing(master):
    async with Operator(master.config) as operator:
        stored, refusals = await operator.backup(), []
        for call in (operator.preview_roles, operator.update_roles):
            with pytest.raises(EvenhandError) as refusal:
                await call([guarantee("eng", "cpus:1")])
            refusals.append((refusal.value.code, str(refusal.value)))
        assert refusals[0] == refusals[1]
        answers = await asyncio.gather(
            *(operator.preview_roles([guarantee(role, "cpus:1")], force=True) for role in "ab")
        )
        assert answers == [RolesPreview([role], [], 0, [], 0, [], 0, [], 0) for role in "ab"]
        assert await operator.backup() == stored
