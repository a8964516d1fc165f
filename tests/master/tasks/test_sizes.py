import pytest

from evenhand.allocator.budget import finished
from evenhand.model import Rescinded, Resources, RoleChange, TaskReason, TaskState, TaskUpdate, calls, parse_amounts
from tests.master.driver import task

CPU = Resources.of(cpus=1)


def limit(driver, role, text):
    driver.operations.update_roles([RoleChange(role, limit=parse_amounts(text))], force=True)


def offered_for(driver, shape, role="*", **options):
    framework = driver.framework(role=role, demand=0)
    framework.request(1, Resources.parse(shape), **options)
    return [str(offer.resources) for offer in framework.offers()]


def booked(reply):
    return [str(result.resources) if result.error is None else result.error.code.name for result in reply.launches]


@pytest.mark.parametrize(
    ("shape", "whole"),
    [
        ("cpus:1", "cpus:1;mem:1000"),
        ("cpus:6", "cpus:6;mem:6000"),
        ("cpus:0.3333", "cpus:0.333;mem:333"),
        ("cpus:0.001", "cpus:0.001;mem:16"),
        ("mem:10", "cpus:1;mem:10"),
        ("gpus:1", "cpus:1;mem:1000;gpus:1"),
        ("cpus:2;mem:1", "cpus:2;mem:1"),
    ],
)
def test_a_shape_gets_its_cpus_share_of_the_leanest_agent(driver, shape, whole):
    driver.agent("rich", "cpus:8;mem:64000;gpus:1")
    driver.agent("lean", "cpus:4;mem:4000")
    assert offered_for(driver, shape) == [whole]


@pytest.mark.parametrize(
    ("text", "offered"),
    [
        ("cpus:1;mem:256", ["cpus:1;mem:256"]),
        ("cpus:4;mem:256", ["cpus:1;mem:64"]),
        ("mem:300", ["cpus:1;mem:300"]),
        ("cpus:1;mem:9999", ["cpus:1;mem:1024"]),
        ("mem:0", []),
    ],
)
def test_the_default_is_within_the_limits_above_the_role(driver, text, offered):
    driver.agent()
    limit(driver, "eng", text)
    assert offered_for(driver, "cpus:1", "eng/web") == offered


def test_nothing_runs_under_a_limit_of_no_cpus(driver):
    driver.agent()
    limit(driver, "eng", "cpus:0")
    assert offered_for(driver, "mem:64", "eng") == []
    classic = driver.framework(role="eng", min_offer=[])
    reply = classic.accept(classic.offers(), task("t", Resources.of(mem=64)))
    assert (booked(reply), driver.used) == (["DOES_NOT_FIT"], {})


def test_growth_and_machines_without_memory_get_nothing_added(driver):
    driver.agent(resources="cpus:4;disk:10")
    assert offered_for(driver, "cpus:1") == ["cpus:1"]
    assert offered_for(driver, "disk:1", growth=True) == ["disk:1"]


def test_waiting_demand_follows_the_agents_and_the_limit_and_keeps_its_count(driver):
    framework = driver.framework(role="eng", demand=0)
    framework.request(3, CPU)
    driver.agent(resources="cpus:1;mem:4000")
    assert booked(framework.accept(framework.offers(), task("first", CPU))) == ["cpus:1;mem:4000"]

    driver.agent("lean", "cpus:4;mem:400")
    [offer] = framework.offers()
    assert (str(offer.resources), offer.entries) == ("cpus:2;mem:200", {"work": 2})

    limit(driver, "eng", "cpus:100;mem:5000")
    assert [each.offer_id for each in framework.take(Rescinded)] == [offer.id]
    assert [str(each.resources) for each in framework.offers()] == ["cpus:2;mem:100"]


def test_a_new_default_leaves_a_suppressed_framework_so(driver):
    framework = driver.framework(demand=0)
    framework.request(1, CPU)
    framework.call(calls.Suppress())
    driver.agent()
    assert framework.offers() == []


def test_tasks_of_a_classic_offer_share_the_memory_that_the_others_leave(driver):
    driver.agent()
    framework = driver.framework()
    tasks = [task("a", CPU), task("large", Resources.of(cpus=1, mem=3196)), task("b", Resources.of(cpus=2))]
    reply = framework.accept(framework.offers(), *tasks)
    assert booked(reply) == ["cpus:1;mem:300", "cpus:1;mem:3196", "cpus:2;mem:600"]


def test_a_task_for_which_little_memory_is_left_may_be_launched_again(driver):
    driver.agent()
    framework = driver.framework()
    framework.accept(framework.offers(), task("all", Resources.of(cpus=1, mem=3900)), task("late", CPU))
    [update] = framework.take(TaskUpdate)
    assert (update.task_id, update.state, update.reason) == ("late", TaskState.DROPPED, TaskReason.DOES_NOT_FIT)


def test_a_replacing_task_without_memory_makes_do_with_the_old_ones(driver):
    driver.agent()
    framework = driver.framework(demand=0)
    assert str(framework.replace(framework.launch("old"), "new", CPU).resources) == "cpus:1;mem:128"


def test_a_variable_that_the_agent_sets_is_refused_by_name(driver):
    driver.agent()
    framework = driver.framework()
    reply = framework.accept(framework.offers(), task("t", env={"EVENHAND_ROLE": "x"}), task("u", env={"PORT": "80"}))
    assert booked(reply) == ["INVALID", "cpus:1;mem:128"]
    assert "EVENHAND_ROLE is set by Evenhand" in reply.launches[0].error.message


def test_a_task_cannot_take_its_size_from_a_growth_and_so_go_without_memory(driver):
    driver.agent()
    framework = driver.framework(demand=0)
    framework.request(1, CPU, growth=True)
    [result] = framework.accept(framework.offers(), task("t", Resources())).launches
    assert (result.error.message, driver.used) == ("is empty, and its entry's shape has no mem", {})


def test_a_task_is_charged_for_memory_on_an_agent_without_cpus_too(driver):
    driver.agent(resources="mem:4096;disk:10")
    framework = driver.framework(min_offer=[])
    assert booked(framework.accept(framework.offers(), task("t", Resources.of(disk=1)))) == ["mem:16;disk:1"]


def test_memory_that_is_reserved_for_others_keeps_no_such_task_from_a_free_cpu(driver):
    driver.agent(resources="cpus:8;mem:800;mem(ads):7200")
    framework = driver.framework(demand=0)
    framework.request(8, CPU)
    assert [str(offer.resources) for offer in framework.offers()] == ["cpus:8;mem:800"]


def test_a_dry_run_reckons_with_the_default_that_the_change_would_bring(driver):
    driver.agent()
    limit(driver, "eng", "cpus:1")
    framework = driver.framework(role="eng", demand=0)
    framework.request(4, CPU)
    [before] = framework.offers()
    changes = [RoleChange("eng", limit=parse_amounts("cpus:4;mem:1024"))]
    preview = finished(driver.core.operations.preview_roles(changes))
    assert ([each.offer.id for each in preview.rescinded], preview.stopping) == ([before.id], [])
    assert "would be offered room for 3 tasks of 1 cpu and 256Mi mem" in preview.starting[0].summary
    assert driver.operations.update_roles(changes) == (["eng"], 1)
    assert [str(offer.resources) for offer in framework.offers()] == ["cpus:4;mem:1024"]
