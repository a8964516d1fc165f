import pytest

from evenhand.model import ErrorCode, EvenhandError, Rescinded, RoleChange, RolePolicy, parse_amounts
from evenhand.model.agent_messages import KillLaunch
from evenhand.model.roles import parse_role_change
from tests.master.driver import task


def limit(role, text):
    return RoleChange(role, limit=parse_amounts(text))


def test_a_change_keeps_what_it_does_not_name(driver):
    driver.operations.update_roles([RoleChange("eng", weight=3, limit={"cpus": 8000})])
    assert driver.operations.update_roles([limit("eng", "gpus:0")]) == (["eng"], 0)
    assert driver.role("eng").policy == RolePolicy(3, limit={"gpus": 0})
    assert driver.operations.update_roles([limit("eng", "gpus:0")]) == ([], 0)


def test_changes_to_single_resources_that_wait_for_one_write_all_stand(driver):
    driver.operations.update_roles([limit("eng", "cpus:8;gpus:0;disk:5")])
    driver.disk_is_stuck = True
    for text in ("cpus:2", "mem:1Gi", "disk:none"):
        driver.core.journal.run(driver.core.operations.update_roles([parse_role_change("eng", limit=text)]))
    driver.disk_is_stuck = False
    driver.settle()
    driver.restart()
    assert driver.role("eng").policy.limit == parse_amounts("cpus:2;mem:1Gi;gpus:0")


def test_a_precondition_sees_the_changes_that_are_still_being_stored(driver):
    seen = []
    driver.disk_is_stuck = True
    update = driver.core.operations.update_roles
    driver.core.journal.run(update([RoleChange("eng", 2)]))
    driver.core.journal.run(update([RoleChange("eng", 3)], precondition=lambda present: seen.append(present["eng"])))
    driver.disk_is_stuck = False
    driver.settle()
    assert seen == [RolePolicy(2)]


def checked(text):
    return RoleChange("eng", limit_changes=parse_amounts(text), check_names=True)


def test_a_resource_that_no_agent_has_takes_no_others_place_unless_forced(driver):
    driver.operations.update_roles([limit("eng", "cpus:8;fpga:1")])
    with pytest.raises(EvenhandError, match=r"limit of eng names 'cups', which no agent has \(did you mean cpus\?\)"):
        driver.operations.update_roles([limit("eng", "cups:10;fpga:1")])
    assert driver.operations.update_roles([limit("eng", "fpga:2")]) == (["eng"], 0)
    assert driver.operations.update_roles([limit("eng", "tpu:1")], force=True) == (["eng"], 0)


def test_a_misspelt_member_limit_takes_no_others_place(driver):
    driver.operations.update_roles([parse_role_change("eng", member_limit="cpus:8")])
    with pytest.raises(EvenhandError, match="member limit of eng names 'cups'"):
        driver.operations.update_roles([parse_role_change("eng", member_limit="none;cups:8")])


def test_member_and_time_limits_outlast_other_changes_and_a_restart(driver):
    change = parse_role_change("eng", member_limit="cpus:8", default_time_limit="1m", max_time_limit="1h")
    driver.operations.update_roles([change])
    driver.operations.update_roles([RoleChange("eng", 2, guarantee={}, limit={})])
    with pytest.raises(EvenhandError, match=r"changes\[1\].default_time_limit_seconds: 2h is above"):
        driver.operations.update_roles([RoleChange("ops", 2), parse_role_change("eng", default_time_limit="2h")])
    driver.restart()
    assert driver.role("eng").policy == RolePolicy(2, {}, {}, {"cpus": 8000}, 60, 3600)


def test_checked_names_are_those_of_the_role_and_of_any_agent_even_if_it_is_away(driver):
    driver.agent("stays")
    driver.agent("away", "cpus:1;Fpga:2").disconnect()
    driver.advance(600)
    assert "Fpga" not in driver.views.cluster("").total
    with pytest.raises(EvenhandError, match="did you mean Fpga"):
        driver.operations.update_roles([checked("fpga:1")])
    driver.operations.update_roles([checked("tpu:1")], force=True)
    assert driver.operations.update_roles([checked("Fpga:1;tpu:2;gpus:0")]) == (["eng"], 0)


def test_a_whole_tree_replaces_every_setting(driver):
    driver.operations.update_roles([RoleChange("a", 2, limit={"cpus": 1}), RoleChange("b", 3), RoleChange("c", 4)])
    changed, _ = driver.operations.update_roles([RoleChange("a", 2), RoleChange("c", 4)], replace_all=True)
    assert changed == ["a", "b"]
    assert driver.core.cluster.allocator.policies == {"a": RolePolicy(2), "c": RolePolicy(4)}


def test_an_update_is_all_or_nothing(driver):
    driver.agent()
    changes = [RoleChange("ops", 5), limit("eng", "cpus:1"), RoleChange("eng/web", guarantee=parse_amounts("cpus:2"))]
    with pytest.raises(EvenhandError, match=r"2 cpus.* limit of 1"):
        driver.operations.update_roles(changes, force=True)
    assert driver.core.cluster.allocator.policies == {}


def test_a_lower_limit_rescinds_only_what_it_must(driver):
    for number in range(4):
        driver.agent(f"a{number}")
    framework = driver.framework(role="eng/web")
    assert len(framework.offers()) == 4
    assert driver.operations.update_roles([RoleChange("eng", weight=9), limit("ops", "cpus:0")])[1] == 0
    assert driver.operations.update_roles([limit("eng", "cpus:10")])[1] == 2
    assert len(framework.take(Rescinded)) == 2
    assert [offer.resources.amount("cpus") for offer in framework.offers()] == [2]


def test_a_new_guarantee_takes_back_offers_but_no_task(driver):
    driver.agent("a1"), driver.agent("a2")
    greedy = driver.framework("greedy", "a")
    owed = driver.framework("owed", "b", demand=3)
    assert owed.offers() == []
    driver.operations.update_roles([RoleChange("b", guarantee=parse_amounts("cpus:3"))])
    assert len(greedy.take(Rescinded)) == 1
    assert [offer.entries for offer in owed.offers()] == [{"work": 3}]


def test_a_limit_below_consumption_needs_force_and_kills_nothing(driver):
    agent, framework = driver.agent(), driver.framework(role="eng", demand=3)
    first = framework.accept(framework.offers(), task("a"), task("b"), task("c")).launches[0].launch_id
    with pytest.raises(EvenhandError, match="limit of 2 cpus is below the 3 that eng consumes"):
        driver.operations.update_roles([limit("eng", "cpus:2")])
    driver.operations.update_roles([limit("eng", "cpus:2")], force=True)
    framework.request(1)
    agent.update(first, "FINISHED")
    assert (agent.take(KillLaunch), framework.offers()) == ([], [])
    driver.operations.delete_role("eng")
    assert len(framework.offers()) == 1


def test_siblings_never_pass_their_parents_limit(driver):
    driver.operations.update_roles([limit("eng", "cpus:2")])
    first, second = (driver.framework(name, f"eng/{name}", demand=0) for name in "ab")
    two_cpus = task("t").resources + task("t").resources
    for framework in (first, second):
        framework.request(1, two_cpus)
    agent = driver.agent(resources="cpus:8;mem:8192")
    assert (driver.role("eng").offered["cpus"], second.offers()) == (2000, [])
    launch_id = first.accept(first.offers(), task("t", two_cpus)).launches[0].launch_id
    assert (driver.role("eng").waiting["cpus"], second.offers()) == (2000, [])
    agent.update(launch_id, "FINISHED")
    assert len(second.offers()) == 1


def test_deleting_a_role_without_settings_says_so(driver):
    with pytest.raises(EvenhandError) as refusal:
        driver.operations.delete_role("typo")
    assert refusal.value.code is ErrorCode.NOT_FOUND


@pytest.mark.parametrize(("before", "after"), [(1000000, 999999.9), (1.0000001, 1.0000002)])
def test_the_event_of_a_change_has_both_weights_in_full(driver, before, after):
    for weight in (before, after):
        driver.operations.update_roles([RoleChange("eng", weight)])
    assert driver.core.take_events_to_log()[-1].message.endswith(f"weight from {before} to {after}")
