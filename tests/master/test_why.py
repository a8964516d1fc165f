"""The figures and words of explanations, and when frameworks are told."""

import shlex

import pytest

from evenhand.master.core import reason_watch
from evenhand.model import (
    Constraint,
    Demand,
    ErrorCode,
    EvenhandError,
    ReasonKind,
    Resources,
    RoleChange,
    SubjectKind,
    Waiting,
    calls,
    parse_amounts,
)
from tests.master.driver import ADMIN, task

TWO_CPUS = Resources.of(cpus=2)


def why(driver, name="", caller=ADMIN, **options):
    driver.settle()
    [explanation] = driver.core.explain(caller, name, **options)
    return explanation


def waiting_of(driver, name="f"):
    [waiting] = why(driver, name).waiting
    return waiting


def fill(driver, name, role, count):
    framework = driver.framework(name, role, demand=count)
    for offer in framework.offers():
        framework.accept([offer], *(task(f"{offer.id}-{n}") for n in range(offer.entries["work"])))
    return framework


def limit(driver, role, text):
    driver.operations.update_roles([RoleChange(role, limit=parse_amounts(text))], force=True)


def test_a_limit_is_named_with_its_figures_and_the_remedy_works(driver):
    for number in range(5):
        driver.agent(f"a{number}")
    limit(driver, "eng", "cpus:8;gpus:0")
    fill(driver, "first", "eng/a", 8)
    framework = driver.framework(role="eng/b", demand=0)
    framework.request(1, TWO_CPUS)
    waiting = waiting_of(driver)
    assert waiting.summary == (
        "Waiting for 2 cpus: role eng is at its limit (8 of 8 cpus). 3 of 5 agents have room. "
        "Raise it with: evenhand role set eng --limit 'cpus:10;gpus:0'"
    )
    [reason] = waiting.reasons
    assert (reason.role, reason.resource, reason.needed, reason.held, reason.bound) == ("eng", "cpus", 2000, 8000, 8000)
    limit(driver, "eng", shlex.split(reason.remedy)[-1])
    assert len(framework.offers()) == 1


@pytest.mark.parametrize("under_a_limit", [False, True])
def test_a_guarantee_names_whose_it_is_and_the_remedy_works(driver, under_a_limit):
    driver.agent(resources="cpus:40;mem:4096" if under_a_limit else "cpus:4;mem:4096")
    if under_a_limit:
        limit(driver, "eng", "cpus:4")
    driver.operations.update_roles([RoleChange("eng/web", guarantee={"cpus": 3000})])
    framework = driver.framework(role="eng/ci", demand=0)
    framework.request(1, TWO_CPUS)
    [reason] = waiting_of(driver).reasons
    assert (reason.kind, reason.role, reason.bound) == (ReasonKind.GUARANTEE, "eng/web", 3000)
    driver.operations.update_roles([RoleChange("eng/web", guarantee=parse_amounts(shlex.split(reason.remedy)[-1]))])
    assert len(framework.offers()) == 1


def test_every_agent_is_counted_under_one_cause_and_the_nearest_miss_is_shown(driver):
    for name, cpus, rack in [("tight", 3, "a"), ("full", 2, "a"), ("small", 1, "a"), ("far", 8, "b")]:
        driver.agent(name, f"cpus:{cpus};mem:4096", rack=rack)
    for name in ("drained", "away", "lost"):
        agent = driver.agent(name, rack="a")
        driver.operations.drain_agent(name, 600) if name == "drained" else agent.disconnect()
        driver.advance(40)
    hog = driver.framework("hog", demand=0)
    for name in ("tight", "full"):
        hog.call(calls.RequestResources("", [Demand(name, TWO_CPUS, 1, constraints=[Constraint.parse(f"id={name}")])]))
        hog.accept(hog.offers(), task(name, TWO_CPUS))
    wish = Demand("work", TWO_CPUS, 1, constraints=[Constraint.parse("rack=a")])
    driver.framework(demand=0).call(calls.RequestResources("", [wish]))
    waiting = waiting_of(driver)
    counts = {kind.value: agents for kind, agents in waiting.ruled_out.items()}
    assert counts == {"cluster_full": 2, "draining": 1, "agent_away": 2, "fits_no_agent": 1, "constraint": 1}
    assert (waiting.agents, waiting.nearest_miss.agent_id, waiting.nearest_miss.lacks) == (7, "tight", {"cpus": 1000})
    on = {name: why(driver, name, kind=SubjectKind.AGENT) for name in ("far", "small", "drained", "away")}
    assert on["far"].waiting[0].reasons[0].constraint == "rack=a"
    assert on["small"].waiting[0].reasons[0].kind is ReasonKind.FITS_NO_AGENT
    assert [on[name].reasons[0].kind.value for name in ("drained", "away")] == ["draining", "agent_away"]


def test_who_is_said_to_be_ahead_does_get_the_room(driver):
    agent = driver.agent()
    ahead, behind = fill(driver, "ahead", "ops", 1), fill(driver, "f", "eng/web", 3)
    limit(driver, "barred", "cpus:0")
    driver.framework("barred", "barred", demand=1)
    ahead.request(1), behind.request(1)
    full, rival = waiting_of(driver).reasons
    assert (full.kind, rival.framework_id, rival.share, rival.rival_share) == (
        ReasonKind.CLUSTER_FULL,
        ahead.id,
        0.75,
        0.25,
    )
    assert [reason.kind for reason in waiting_of(driver, "ahead").reasons] == [ReasonKind.CLUSTER_FULL]
    agent.receive_launches()
    agent.update(list(agent.tasks)[-1], "FINISHED")
    assert (len(ahead.offers()), behind.offers()) == (1, [])


def test_a_filter_says_until_when_and_shows_the_frameworks_side_until_it_launches(driver):
    driver.agent()
    framework = driver.framework(demand=2)
    framework.call(calls.Decline([offer.id for offer in framework.offers()], 100, "no licence\n" + "x" * 999))
    driver.advance(10)
    waiting = waiting_of(driver)
    assert (waiting.reasons[0].kind, waiting.reasons[0].until) == (ReasonKind.FILTERED, pytest.approx(driver.now + 90))
    assert (
        "for up to 90s" in waiting.summary and "'no licence\\nxxx" in waiting.summary and len(waiting.declined) == 255
    )
    driver.advance(90)
    framework.accept(framework.offers(), task("t"))
    framework.request(1, Resources.of(cpus=99))
    assert waiting_of(driver).declined == ""


@pytest.mark.parametrize(
    ("shape", "resource"), [("cpus:9", "cpus"), ("cpus:1;fpgas:1", "fpgas"), ("cpus:1;ports:[80]", "ports")]
)
def test_what_fits_no_agent_names_the_resource(driver, shape, resource):
    driver.agent()
    driver.framework(demand=0).request(1, Resources.parse(shape))
    [reason] = waiting_of(driver).reasons
    assert (reason.kind, reason.resource) == (ReasonKind.FITS_NO_AGENT, resource)


def test_a_name_gives_all_that_it_stands_for(driver):
    driver.agent("web", "cpus:1;mem:128")
    framework = driver.framework("web", "web/prod", demand=0)
    launch_id = framework.launch("web")
    framework.request(1, entry="web")
    assert [each.kind.value for each in driver.core.explain(ADMIN, "web")] == [
        "framework",
        "role",
        "agent",
        "task",
        "task",
    ]
    assert "is staging" in why(driver, launch_id).summary
    assert why(driver, framework.id).name == why(driver, "web", kind=SubjectKind.ROLE).name == "web"


def test_a_user_learns_nothing_of_anothers_task(driver):
    driver.agent()
    launch_id = driver.framework(demand=0).launch("t")
    with pytest.raises(EvenhandError) as refusal:
        why(driver, launch_id, driver.token("user", roles=["eng"], user="nobody"))
    assert refusal.value.code is ErrorCode.NOT_FOUND


def test_the_longest_waiting_come_first_and_the_rest_are_counted(driver):
    frameworks = [driver.framework(f"f{number}", demand=0) for number in range(5)]
    for framework in reversed(frameworks):
        framework.request(1)
        driver.advance(1)
    answer = why(driver, most=2)
    assert ([each.framework_name for each in answer.waiting], answer.more) == (["f4", "f3"], 3)
    assert answer.waiting[0].since == driver.now - 5


def test_a_framework_is_told_once_for_each_change_of_cause_and_then_the_master_rests(driver):
    def told():
        driver.advance(5)
        return [each.reasons[0].kind.value for each in framework.take(Waiting)]

    framework = driver.framework(role="eng", demand=1)
    assert (told(), told()) == (["no_agents"], [])
    limit(driver, "eng", "cpus:0")
    driver.agent()
    assert told() == ["limit"]
    driver.advance(100)
    driver.core.set_time(driver.core.next_wake)
    driver.settle()
    assert driver.core.next_wake == float("inf")


def test_demand_that_is_served_promptly_is_never_explained(driver):
    driver.agent()
    framework = driver.framework(demand=0)
    framework.launch("t")
    driver.advance(5)
    assert framework.take(Waiting) == []


def test_every_framework_is_told_however_many_wait(driver):
    frameworks = [driver.framework(f"f{number}", demand=1) for number in range(400)]
    driver.advance(20)
    assert {len(framework.take(Waiting)) for framework in frameworks} == {1}


def test_demand_that_was_on_offer_for_a_while_is_explained_once_it_is_declined(driver):
    driver.agent()
    framework = driver.framework(demand=1)
    driver.advance(5)
    framework.decline(framework.offers(), 100)
    driver.advance(5)
    assert [each.reasons[0].kind for each in framework.take(Waiting)] == [ReasonKind.FILTERED]


def test_a_look_does_bounded_work_and_a_newcomer_does_not_wait_for_a_whole_round(driver, monkeypatch):
    monkeypatch.setattr(reason_watch, "_STEPS_PER_LOOK", 500)
    many = driver.framework("many", demand=0)
    many.call(calls.RequestResources("", [Demand(f"d{number}", TWO_CPUS, 1) for number in range(50)]))
    driver.advance(1)
    assert 0 < len(first := many.take(Waiting)) < 10
    driver.advance(30)
    assert len({each.demand.id for each in first + many.take(Waiting)}) == 50
    newcomer = driver.framework(demand=1)
    driver.advance(1)
    assert len(newcomer.take(Waiting)) == 1
