"""A gang is offered and launched as one, and never goes on in part."""

import pytest

from evenhand.model import Rescinded, TaskReason, TaskUpdate, calls
from evenhand.model.agent_messages import Forget, KillLaunch, Launch
from evenhand.model.gangs import GangMember
from tests.master.driver import ADMIN, ONE_CPU, task

MACHINE = "cpus:2;mem:1024;gpus:2;ports:[7000-7009]"


class Gang:
    """Three tasks: ranks 0 and 1 on `a`, and rank 2 on `b`."""

    def __init__(self, driver, shape=ONE_CPU, **options):
        self.driver, self.a, self.b = driver, driver.agent("a", MACHINE, key="a"), driver.agent("b", MACHINE, key="b")
        self.framework = driver.framework(demand=0, failover_seconds=3600)
        self.framework.request(3, shape, gang=True, **options)
        [self.offer] = self.framework.offers()

    def accept(self, **of_last):
        tasks = [task("t0", ports=1), task("t1"), task("t2", **of_last)]
        return self.framework.try_call(calls.Accept([self.offer.id], tasks))

    def start(self):
        self.ids = [each.launch_id for each in self.accept().launches]
        for agent, launch_id in zip((self.a, self.a, self.b), self.ids, strict=True):
            agent.update(launch_id, "RUNNING")
        return self

    def kills(self):
        orders = [*self.a.take(KillLaunch), *self.b.take(KillLaunch)]
        return {self.ids.index(each.launch_id): each for each in orders}


@pytest.fixture
def gang(driver):
    return Gang(driver, ports=1)


def test_each_task_is_told_its_rank_and_where_the_gang_meets(gang):
    assert [(each.agent_id, each.tasks) for each in gang.offer.gang] == [("a", 2), ("b", 1)]
    gang.accept(env={"MASTER_ADDR": "mine"})
    envs = [each.task.env for each in (*gang.a.take(Launch), *gang.b.take(Launch))]
    assert envs[1] == {
        "EVENHAND_GANG_RANK": "1",
        "EVENHAND_GANG_LOCAL_RANK": "1",
        "EVENHAND_GANG_SIZE": "3",
        "EVENHAND_GANG_HOSTS": "a,b",
        "EVENHAND_GANG_ADDRESS": "a:7000",
        "RANK": "1",
        "LOCAL_RANK": "1",
        "WORLD_SIZE": "3",
        "MASTER_ADDR": "a",
        "MASTER_PORT": "7000",
    }
    assert (envs[2]["RANK"], envs[2]["LOCAL_RANK"], envs[2]["MASTER_ADDR"]) == ("2", "0", "mine")


def test_a_task_with_gpus_has_the_local_rank_of_the_first_that_it_sees(driver):
    shape = ONE_CPU + ONE_CPU.parse("gpus:1")
    gang = Gang(driver, shape)
    gang.framework.accept([gang.offer], *(task(name, shape) for name in "xyz"))
    ranks = [(each.task.env["LOCAL_RANK"], each.task.env["EVENHAND_GANG_LOCAL_RANK"]) for each in gang.a.take(Launch)]
    assert ranks == [("0", "0"), ("0", "1")]


@pytest.mark.parametrize("of_last", [{"resources": ONE_CPU + ONE_CPU}, {"env": {"EVENHAND_ROLE": "x"}}])
def test_if_one_task_is_refused_none_is_launched_and_the_others_are_told_why(gang, of_last):
    gang.accept(**of_last)
    *others, last = gang.framework.take(TaskUpdate)
    assert {(each.state.name, each.reason.name) for each in others} == {("DROPPED", "GANG_BROKEN")}
    assert (last.state.name, others[0].message) == ("ERROR", f"task t2 was refused: {last.message}")
    assert not gang.a.take(Launch) and not gang.driver.used


@pytest.mark.parametrize("env", [{"EVENHAND_GANG_RANK": "9"}, {"LONG": "x" * (120 * 1024 - 50)}])
def test_variables_that_leave_no_place_for_the_gangs_are_refused_and_the_offer_stays(gang, env):
    assert gang.accept(env=env).error.field == "tasks[2].env"
    assert all(each.launch_id for each in gang.accept().launches)


def test_the_offer_is_rescinded_once_if_any_of_its_agents_goes(gang):
    gang.b.disconnect()
    assert [each.offer_id for each in gang.framework.take(Rescinded)] == [gang.offer.id]
    assert not gang.driver.views.cluster("").offered


def test_the_offer_expires_on_all_its_agents(gang):
    gang.driver.advance(gang.driver.settings.offer_timeout_seconds)
    assert len(gang.framework.take(Rescinded)) == 1 and not gang.driver.views.cluster("").offered


def test_when_one_fails_the_others_are_killed_although_the_framework_is_away(gang):
    gang.start().framework.disconnect()
    gang.b.update(gang.ids[2], "FAILED", exit_code=3)
    assert {rank: (each.reason, each.message) for rank, each in gang.kills().items()} == dict.fromkeys(
        (0, 1), (TaskReason.GANG_BROKEN, "task t2 on b exited with 3")
    )


def test_when_one_finishes_the_others_go_on_and_its_agent_keeps_it_until_they_have(gang):
    gang.start().b.update(gang.ids[2], "FINISHED")
    gang.framework.acknowledge(gang.ids[2], 2)
    gang.driver.advance(600)
    assert not gang.kills() and not gang.b.take(Forget)
    for launch_id in gang.ids[:2]:
        gang.a.update(launch_id, "FINISHED")
        gang.framework.acknowledge(launch_id, 2)
    gang.driver.advance(60)
    assert gang.b.take(Forget) and not gang.driver.core.cluster.tasks


def test_when_an_agent_becomes_unreachable_the_others_are_killed_and_its_own_task_when_it_returns(gang):
    gang.start().b.disconnect()
    gang.driver.advance(gang.driver.settings.agent_timeout_seconds - 1)
    assert not gang.kills()
    gang.driver.advance(2)
    assert gang.kills().keys() == {0, 1}
    gang.b.register(rejoining=True)
    assert gang.kills().keys() == {2}


def test_a_framework_that_kills_one_kills_all_with_its_own_grace_period(gang):
    gang.start().framework.call(calls.Kill("t1", 600))
    assert [(each.reason.name, each.grace_seconds) for each in gang.kills().values()] == [
        ("KILLED_BY_FRAMEWORK", 600)
    ] * 3


def test_a_task_of_a_gang_cannot_be_replaced(gang):
    assert "is in a gang" in gang.start().framework.replace(gang.ids[0], "next").error.message


@pytest.mark.parametrize(("last", "killed"), [("RUNNING", set()), ("FINISHED", set()), (None, {0, 1})])
def test_a_new_master_kills_a_gang_only_if_a_task_never_reached_its_agent(gang, last, killed):
    gang.start()
    if last:
        gang.framework.acknowledge(gang.ids[2], gang.b.update(gang.ids[2], last).sequence)
    else:
        gang.b.tasks.clear()
    gang.driver.restart()
    gang.a.register(rejoining=True)
    assert not gang.kills()
    gang.b.register(rejoining=True)
    assert gang.kills().keys() == killed


def test_a_tasks_status_has_its_gang_as_it_was_asked_for_even_under_a_new_master(driver):
    gang = Gang(driver, ports=1, per_agent=2).start()

    def listed():
        return {each.gang for each in driver.views.tasks(ADMIN, "", "", "", False)}

    assert listed() == (members := {GangMember(gang.ids[0], rank, 3, per_agent=2) for rank in range(3)})
    driver.restart()
    gang.a.register(rejoining=True)
    gang.b.register(rejoining=True)
    assert listed() == members


def test_a_new_master_remembers_a_broken_gang_until_all_agents_have_reported(gang):
    gang.start().driver.agent("late", key="late")
    gang.b.update(gang.ids[2], "FAILED", exit_code=3)
    gang.kills()
    gang.driver.restart()
    gang.b.register(rejoining=True)
    gang.driver.framework(demand=0, framework_id=gang.framework.id).acknowledge(gang.ids[2], 2)
    gang.a.register(rejoining=True)
    assert [each.message for each in gang.kills().values()] == ["task t2 on b exited with 3"] * 2
