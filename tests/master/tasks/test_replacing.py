"""Launches that take over another's allocation, and allocations that are kept for them."""

import pytest

from evenhand.model import Demand, ErrorCode, FrameworkSpec, Resources, RoleChange, TaskReason, TaskUpdate, calls
from evenhand.model.agent_messages import Forget, KillLaunch, Launch, Leave
from tests.master.driver import ONE_CPU, task

TWO_CPUS = Resources.parse("cpus:2;mem:128")
HALF = Resources.parse("cpus:0.5;mem:128")


class Scene:
    """A framework in the role eng runs the task `old`, on an agent with room for one more."""

    def __init__(self, driver, resources="cpus:2;mem:1024;ports:[1-9]", **options):
        self.driver = driver
        self.agent, self.framework = driver.agent(resources=resources), driver.framework(role="eng", demand=0)
        self.old = self.framework.launch("old", **options)
        self.agent.update(self.old, "RUNNING")
        self.framework.states()

    @property
    def cpus(self):
        return self.driver.used.get("cpus", 0) / 1000

    def replace(self, launch_id, task_id, *arguments, **options):
        result = self.framework.replace(launch_id, task_id, *arguments, **options)
        assert result.error is None, result.error
        self.agent.receive_launches()
        return result.launch_id

    def offers(self, shape="cpus:1", ports=0):
        self.framework.call(calls.RequestResources("", [Demand("growth", Resources.parse(shape), 1, ports)]))
        return self.framework.offers()

    def grow(self, **options):
        return self.replace(self.old, "new", TWO_CPUS, self.offers(), **options)

    def refusal(self, launch_id, *arguments, **options):
        self.framework.states()
        result = self.framework.replace(launch_id, "refused", *arguments, **options)
        [update] = self.framework.take(TaskUpdate)
        return update.state.name, update.reason.name, result.error.code.name

    def restart_master(self, order=list, after_seconds=1):
        self.driver.restart(after_seconds)
        self.framework = self.driver.framework(role="eng", demand=0, framework_id=self.framework.id)
        self.agent.tasks = dict(order(self.agent.tasks.items()))
        self.agent.register(rejoining=True)
        assert not self.agent.link.closed

    def end(self, launch_id, state="FAILED"):
        return self.agent.update(launch_id, state, time=self.driver.now)


@pytest.fixture
def scene(driver):
    return Scene(driver)


@pytest.fixture
def keeping(driver):
    return Scene(driver, "cpus:1;mem:128", keep_room_seconds=30)


def nothing_to_replace(code):
    return "DROPPED", "NOTHING_TO_REPLACE", code


def test_a_role_at_its_limit_replaces_a_task_and_a_rival_never_gets_the_slot(driver):
    scene = Scene(driver, "cpus:1;mem:128")
    driver.operations.update_roles([RoleChange("eng", limit={"cpus": 1000})])
    rival = driver.framework("rival", "ops")
    new = scene.framework.replace(scene.old, "new").launch_id
    [launch] = scene.agent.inbox[1:]
    assert (launch.launch_id, launch.task.replaces, launch.resources) == (new, scene.old, ONE_CPU)
    for launch_id, state in [(scene.old, "KILLING"), (scene.old, "KILLED"), (new, "RUNNING")]:
        scene.agent.update(launch_id, state)
        assert (scene.cpus, rival.offers()) == (1, [])
    scene.end(new)
    assert len(rival.offers()) == 1


def test_only_the_growth_is_taken_and_the_surplus_is_freed_with_the_old_task(driver, scene):
    reply = scene.framework.accept(scene.offers(), task("new", Resources.parse("cpus:2;mem:32"), replaces=scene.old))
    assert (reply.demand[0].count, driver.used) == (0, {"cpus": 2000, "mem": 128_000})
    scene.end(scene.old, "KILLED")
    assert driver.used == {"cpus": 2000, "mem": 32_000}


def test_a_replacement_that_ends_first_leaves_the_room_to_the_old_task(scene):
    new = scene.grow(keep_room_seconds=30)
    scene.end(new)
    assert scene.cpus == 1
    assert scene.refusal(new) == nothing_to_replace("NOT_FOUND")
    scene.replace(scene.old, "second try")


def test_a_waiting_replacement_can_be_replaced_and_the_room_fits_all_that_are_left(scene):
    second = scene.grow()
    third = scene.replace(second, "third", HALF)
    assert scene.refusal(scene.old) == scene.refusal(second) == nothing_to_replace("CONFLICT")
    booked = []
    for launch_id in (second, scene.old, third):
        scene.end(launch_id, "KILLED")
        booked.append(scene.cpus)
    assert booked == [1, 0.5, 0]


def test_a_line_of_replacements_does_not_fork_when_its_middle_ends(scene):
    second = scene.replace(scene.old, "second")
    third = scene.replace(second, "third")
    scene.end(second)
    assert scene.refusal(scene.old) == nothing_to_replace("CONFLICT")
    scene.agent.update(scene.old, "KILLING")
    scene.replace(third, "fourth")


def test_a_flood_of_replacements_waits_for_the_agent(scene):
    last = scene.old
    for number in range(15):
        last = scene.replace(last, f"t{number}")
    assert scene.refusal(last) == nothing_to_replace("UNAVAILABLE")


def test_ports_keep_their_numbers_and_their_order(driver):
    driver.agent(resources="cpus:4;mem:1024;ports:[1-9]")
    framework = driver.framework()
    first = task("old", ONE_CPU + Resources.parse("ports:[4-5]"))
    [old] = framework.accept(framework.offers(), first, seconds=0).launches
    more = framework.replace(old.launch_id, "more", offers=framework.offers(), ports=3)
    fewer = framework.replace(more.launch_id, "fewer", ports=1)
    assert (list(more.resources.ports), list(fewer.resources.ports)) == ([4, 5, 6], [4])


def test_reserved_resources_and_gpus_are_taken_over(driver):
    agent = driver.agent(resources="cpus:1;mem:128;gpus:1;cpus(eng):1")
    framework, size = driver.framework(role="eng"), Resources.parse("cpus:2;mem:128;gpus:1")
    [old] = framework.accept(framework.offers(), task("old", size)).launches
    framework.replace(old.launch_id, "new", Resources.parse("cpus:1;gpus:1"))
    agent.update(old.launch_id, "KILLED")
    assert list(agent.tasks.values())[-1].launch.resources == Resources.parse("mem:64;gpus:1;cpus(eng):1")
    assert driver.used == {"cpus": 1000, "mem": 64_000, "gpus": 1000}


@pytest.mark.parametrize("needs", [{"resources": TWO_CPUS}, {"ports": 1}, {"resources": Resources.of(fpgas=1)}])
def test_one_that_does_not_fit_touches_nothing(scene, needs):
    assert scene.refusal(scene.old, **needs) == ("ERROR", "DOES_NOT_FIT", "DOES_NOT_FIT")
    assert (scene.agent.take(Launch | KillLaunch), scene.cpus) == ([], 1)
    scene.replace(scene.old, "new")


@pytest.mark.parametrize(
    ("trouble", "code"),
    [
        (lambda scene: scene.end(scene.old), "NOT_FOUND"),
        (lambda scene: scene.framework.call(calls.Kill("old")), "CONFLICT"),
        (lambda scene: scene.agent.update(scene.old, "KILLING"), "CONFLICT"),
        (lambda scene: scene.driver.operations.drain_agent("a1", 60), "CONFLICT"),
        (lambda scene: scene.agent.disconnect(), "UNAVAILABLE"),
    ],
)
def test_there_may_be_nothing_to_replace(scene, trouble, code):
    trouble(scene)
    assert scene.refusal(scene.old) == nothing_to_replace(code)
    assert scene.agent.take(Launch) == []


def test_a_new_master_says_to_try_again_until_the_agent_has_reported(driver, scene):
    driver.restart()
    scene.framework = driver.framework(role="eng", demand=0, framework_id=scene.framework.id)
    assert scene.refusal(scene.old) == nothing_to_replace("UNAVAILABLE")


def test_a_refusal_returns_the_offers(driver, scene):
    assert scene.refusal("t-unknown", TWO_CPUS, scene.offers()) == nothing_to_replace("NOT_FOUND")
    assert driver.views.cluster("").offered == {}


def test_another_frameworks_task_is_out_of_reach(driver, scene):
    scene.framework = driver.framework("other", "eng", demand=0)
    assert scene.refusal(scene.old) == nothing_to_replace("NOT_FOUND")


def test_rights_are_those_of_the_moment(driver):
    driver.token("jobs", "delegate")
    driver.token("ann", roles=["eng"], user="ann")
    agent, framework = driver.agent(), driver.framework(role="eng", demand=0, token="jobs")
    new = framework.replace(framework.launch("old", owner="ann"), "new", owner="ann").launch_id
    assert [launch.user for launch in agent.take(Launch)] == ["ann", "ann"]
    driver.token("ann", roles=["ops"], user="ann", replace=True)
    assert framework.replace(new, "third", owner="ann").error.code is ErrorCode.FORBIDDEN
    framework.call(calls.UpdateFramework(FrameworkSpec("f", ["ops"]), ["ops"]))
    assert "has left the role 'eng'" in framework.replace(new, "third", owner="admin").error.message


def test_a_malformed_call_changes_nothing(driver, scene):
    driver.agent("a2", "cpus:9;mem:1024")
    elsewhere = [offer.id for offer in scene.offers("cpus:5")]
    new = task("new", replaces=scene.old)
    for call, field in [
        (calls.Accept(elsewhere, [new]), "offer_ids"),
        (calls.Accept(elsewhere, [task("plain"), new]), "tasks[1].replaces"),
        (calls.Accept([], [task("new", Resources(), replaces=scene.old)]), "tasks[0].resources"),
        (calls.Accept([], [task("old", replaces=scene.old)]), "tasks[0].id"),
    ]:
        assert scene.framework.try_call(call).error.field == field
    assert (driver.views.cluster("").offered["cpus"], scene.cpus) == (5000, 1)


def test_a_launch_that_never_arrived_gives_its_growth_back(scene):
    del scene.agent.tasks[scene.grow()]
    scene.agent.register(rejoining=True)
    assert (scene.framework.states(), scene.cpus) == ([("new", "DROPPED")], 1)
    scene.replace(scene.old, "again")


@pytest.mark.parametrize("order", [list, reversed])
def test_a_new_master_books_the_room_once_even_without_the_middle_of_the_line(scene, order):
    second = scene.grow()
    third = scene.replace(second, "third", TWO_CPUS)
    scene.agent.update(scene.old, "KILLING")
    del scene.agent.tasks[second]
    scene.restart_master(order)
    assert scene.cpus == 2
    assert scene.refusal(scene.old) == nothing_to_replace("CONFLICT")
    scene.replace(third, "fourth", HALF)
    scene.end(third, "KILLED")
    assert scene.cpus == 1


def test_an_unreachable_agent_returns_with_both_in_one_room(driver, scene):
    scene.grow()
    scene.agent.disconnect()
    driver.advance(61)
    assert scene.cpus == 0
    scene.agent.register(rejoining=True)
    assert scene.cpus == 2


def test_tasks_that_were_written_off_share_their_room_until_they_have_ended(scene):
    new = scene.grow()
    tasks, scene.agent.tasks = scene.agent.tasks, {}
    scene.agent.register(rejoining=True)
    scene.agent.tasks = tasks
    scene.agent.register(rejoining=True)
    assert (len(scene.agent.take(KillLaunch)), scene.cpus) == (2, 2)
    scene.end(new, "KILLED")
    assert scene.cpus == 1


def test_an_agent_cannot_move_a_launch_into_another_room(scene):
    other = scene.framework.launch("other")
    scene.agent.receive_launches()
    scene.agent.tasks[other].launch.first_launch_id = scene.old
    scene.restart_master()
    assert [kill.launch_id for kill in scene.agent.take(KillLaunch)] == [other]
    assert scene.refusal(scene.old) == nothing_to_replace("CONFLICT")


def test_a_teardown_kills_both_and_leaves_nothing(driver, scene):
    new = scene.grow()
    scene.framework.call(calls.Teardown())
    kills = [(kill.launch_id, kill.reason) for kill in scene.agent.take(KillLaunch)]
    assert kills == [(scene.old, TaskReason.FRAMEWORK_REMOVED), (new, TaskReason.FRAMEWORK_REMOVED)]
    scene.end(new, "KILLED")
    scene.end(scene.old, "KILLED")
    assert (driver.used, driver.core.cluster.frameworks) == ({}, {})


@pytest.mark.parametrize("state", ["FAILED", "FINISHED"])
def test_a_kept_room_goes_to_the_replacement(driver, keeping, state):
    rival = driver.framework("rival", "ops")
    ending = keeping.end(keeping.old, state)
    driver.advance(29)
    keeping.replace(keeping.old, "new")
    keeping.framework.acknowledge(keeping.old, ending.sequence)
    driver.advance(60)
    assert (keeping.cpus, rival.offers()) == (1, [])


@pytest.mark.parametrize(
    "release",
    [
        lambda scene: scene.framework.acknowledge(scene.old, 2),
        lambda scene: scene.driver.advance(30),
        lambda scene: scene.framework.call(calls.Teardown()),
    ],
)
def test_a_kept_room_is_offered_again_in_the_end(driver, keeping, release):
    rival = driver.framework("rival", "ops")
    keeping.end(keeping.old)
    keeping.framework.acknowledge(keeping.old, 1)
    assert rival.offers() == []
    release(keeping)
    assert (keeping.cpus, len(rival.offers())) == (0, 1)


def test_the_agent_is_told_at_once_that_the_room_was_given_up(keeping):
    keeping.framework.acknowledge(keeping.old, keeping.end(keeping.old).sequence)
    assert keeping.agent.take(Forget) == [Forget(keeping.old)]


def test_no_room_is_kept_for_a_task_that_was_to_be_killed(keeping):
    keeping.framework.call(calls.Kill("old"))
    keeping.end(keeping.old, "FINISHED")
    assert keeping.cpus == 0


def test_a_room_is_kept_for_a_task_that_ended_while_its_agent_was_unreachable(driver, keeping):
    keeping.agent.disconnect()
    keeping.end(keeping.old)
    driver.advance(100)
    keeping.agent.register(rejoining=True)
    keeping.replace(keeping.old, "new")


def test_a_new_master_keeps_the_room_for_the_rest_of_the_time(driver, keeping):
    keeping.end(keeping.old)
    keeping.restart_master(after_seconds=20)
    driver.advance(9)
    assert keeping.cpus == 1
    driver.advance(1)
    assert keeping.cpus == 0
    keeping.restart_master()
    assert keeping.cpus == 0


@pytest.mark.parametrize("order", [list, reversed])
def test_a_new_master_keeps_the_room_for_the_last_to_end_in_it(driver, keeping, order):
    keeping.end(keeping.old)
    new = keeping.replace(keeping.old, "new", keep_room_seconds=30)
    driver.advance(1)
    keeping.end(new)
    keeping.restart_master(order)
    assert keeping.refusal(keeping.old) == nothing_to_replace("NOT_FOUND")
    keeping.replace(new, "third")


@pytest.mark.parametrize("order", [list, reversed])
def test_a_kept_room_yields_to_a_task_that_an_earlier_master_put_there(driver, keeping, order):
    keeping.agent.update(keeping.old, "FAILED", time=driver.now + 3600)
    driver.advance(30)
    other = keeping.framework.launch("other")
    keeping.agent.update(other, "RUNNING")
    keeping.restart_master(order)
    assert (keeping.cpus, keeping.refusal(keeping.old)) == (1, nothing_to_replace("NOT_FOUND"))


def test_an_agent_that_left_and_joined_again_keeps_no_room(driver, keeping):
    keeping.end(keeping.old)
    driver.core.report(keeping.agent.link, Leave())
    driver.settle()
    keeping.agent.register()
    driver.advance(30)
    assert (keeping.cpus, keeping.refusal(keeping.old)) == (0, nothing_to_replace("NOT_FOUND"))


@pytest.mark.parametrize(("limit", "code"), [(1000, ErrorCode.NOT_FOUND), (2000, None)])
def test_a_room_that_a_new_master_keeps_again_is_no_way_past_a_limit(driver, limit, code):
    scene = Scene(driver, keep_room_seconds=30)
    driver.operations.update_roles([RoleChange("eng", limit={"cpus": limit})])
    scene.end(scene.old)
    second = scene.replace(scene.old, "second")
    scene.framework.acknowledge(second, scene.end(second).sequence)
    del scene.agent.tasks[second]
    scene.agent.update(scene.framework.launch("other"), "RUNNING")
    scene.restart_master()
    error = scene.framework.replace(scene.old, "third").error
    assert (error and error.code, scene.cpus) == (code, limit / 1000)


def test_under_a_limit_such_a_room_waits_for_all_agents(driver, keeping):
    driver.operations.update_roles([RoleChange("eng", limit={"cpus": 1000})])
    late = driver.agent("a2")
    keeping.end(keeping.old)
    keeping.restart_master()
    assert keeping.refusal(keeping.old) == nothing_to_replace("UNAVAILABLE")
    late.register(rejoining=True)
    keeping.replace(keeping.old, "new")
