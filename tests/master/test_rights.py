"""What each token may do with frameworks, tasks and agents."""

import dataclasses

import pytest

from evenhand.model import Demand, ErrorCode, EvenhandError, FrameworkSpec, TaskState, TaskUpdate, calls
from evenhand.model.agent_messages import KillLaunch, Launch, ReportedTask
from evenhand.model.events import Closed
from tests.master.driver import ADMIN, ONE_CPU, Driver, Framework, task


@pytest.fixture
def ann(driver):
    return driver.token("ann", roles=["eng"], user="ann")


@pytest.fixture
def bob(driver):
    return driver.token("bob", roles=["eng", "ops/night"], user="bob")


@pytest.fixture
def agent(driver):
    driver.token("join", "agent")
    return driver.agent(token="join", key="first")


def refusal(action, *arguments, **options):
    with pytest.raises(EvenhandError) as failure:
        action(*arguments, **options)
    return failure.value.code


def listed(driver, caller):
    return [each.update.task_id for each in driver.views.tasks(caller, "", "", "", include_ended=True) if each]


@pytest.mark.parametrize(
    ("role", "allowed"),
    [("eng", True), ("eng/web", True), ("ops/night/a", True), ("ops", False), ("engine", False), ("*", False)],
)
def test_a_user_is_held_to_its_subtrees(driver, bob, role, allowed):
    spec = FrameworkSpec("f", ["eng", role])
    subscribed = Framework(driver, "bob").try_call(calls.Subscribe(spec))
    updated = driver.framework(role="eng", token="bob").try_call(calls.UpdateFramework(spec))
    assert {reply.error and reply.error.code for reply in (subscribed, updated)} == {
        None if allowed else ErrorCode.FORBIDDEN
    }


@pytest.mark.parametrize("thief", ["bob", "admin"])
@pytest.mark.parametrize("restart", [False, True])
def test_nobody_takes_over_anothers_framework(driver, ann, bob, thief, restart):
    framework = driver.framework(role="eng", token="ann")
    if restart:
        driver.restart()
    error = Framework(driver, thief).try_call(calls.Subscribe(FrameworkSpec("f", ["eng"]), framework.id)).error
    assert (error.code, framework.take(Closed)) == (ErrorCode.FORBIDDEN, [])


def test_a_user_sees_and_ends_only_its_own(driver, agent, ann, bob):
    theirs = driver.framework(role="eng", demand=0, token="ann").launch("t")
    bobs = driver.framework("g", "eng", demand=0, token="bob")
    for name in (theirs, "t"):
        assert refusal(driver.views.find_task, bob, name) is ErrorCode.FORBIDDEN
        assert refusal(driver.operations.kill_task, bob, name, None) is ErrorCode.FORBIDDEN
    assert refusal(driver.operations.teardown_framework, bob, "f") is ErrorCode.FORBIDDEN
    bobs.call(calls.Kill("t", launch_id=theirs))
    assert (agent.take(KillLaunch), listed(driver, bob), listed(driver, ann)) == ([], [], ["t"])

    own = bobs.launch("t")
    driver.operations.kill_task(bob, "t", None)
    assert [order.launch_id for order in agent.take(KillLaunch)] == [own]
    assert listed(driver, ADMIN) == listed(driver, driver.token("viewer", "read-only")) == ["t", "t"]


def test_a_framework_learns_nothing_of_anothers_ended_task(driver, agent, ann, bob):
    framework = driver.framework(role="eng", demand=0, token="ann")
    launch_id = framework.launch("t")
    framework.acknowledge(launch_id, agent.update(launch_id, "FAILED").sequence)
    spy = driver.framework("g", "eng", demand=0, token="bob")
    spy.call(calls.Reconcile(["t"], [calls.ExpectedTask("t", "a1", launch_id)]))
    assert spy.states() == [("t", "UNKNOWN"), ("t", "GONE")]


@pytest.mark.parametrize(
    ("launcher", "owner", "outcome"),
    [
        ("admin", "", ("admin", "")),
        ("admin", "ann", ("ann", "ann")),
        ("ann", "", ("ann", "ann")),
        ("ann", "ann", ("ann", "ann")),
        ("ann", "bob", None),
        ("ann", "admin", None),
        ("jobs", "bob", ("bob", "bob")),
        ("jobs", "admin", ("admin", "")),
        ("jobs", "", None),
        ("jobs", "jobs", None),
        ("jobs", "join", None),
        ("jobs", "nobody known", None),
        ("jobs", "outsider", None),
        ("confined", "bob", ("bob", "bob")),
        ("confined", "operator", ("operator", "op")),
        ("confined", "admin", None),
    ],
)
def test_whose_task_it_is_and_who_it_runs_as(driver, agent, ann, bob, launcher, owner, outcome):
    driver.token("jobs", "delegate")
    driver.token("confined", "delegate", roles=["eng"])
    driver.token("operator", "admin", user="op")
    driver.token("outsider", roles=["ops"], user="outsider")
    framework = driver.framework(role="eng", demand=2, token=launcher)
    offers = framework.offers()
    first, second = framework.accept(offers, task("t", owner=owner), task("sound", owner="ann")).launches
    launches = {launch.task.id: (launch.owner, launch.user) for launch in agent.take(Launch)}
    assert (launches.get("t"), launches["sound"], second.error) == (outcome, ("ann", "ann"), None)
    if outcome is None:
        assert (first.error.code, framework.states()) == (ErrorCode.FORBIDDEN, [("t", "ERROR")])
        assert driver.used["cpus"] == 1000


def test_a_delegate_loses_a_revoked_owner_at_once_and_both_see_the_task(driver, agent, ann, bob):
    jobs = driver.token("jobs", "delegate", roles=["eng"])
    framework = driver.framework(role="eng", demand=0, token="jobs")
    framework.launch("t", owner="ann")
    assert (listed(driver, jobs), listed(driver, ann), listed(driver, bob)) == (["t"], ["t"], [])
    driver.perform(driver.core.tokens.revoke("ann"))
    assert framework.launch("u", owner="ann") == ""


@pytest.mark.parametrize("kind", ["read-only", "agent"])
def test_who_cannot_run_a_framework(driver, kind):
    driver.token("holder", kind)
    assert refusal(Framework, driver, "holder") is ErrorCode.FORBIDDEN


def test_a_user_cannot_join_as_an_agent(driver, ann):
    assert refusal(driver.agent, token="ann", key="k") is ErrorCode.FORBIDDEN


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("token", "key"), [("join", "other"), ("join", ""), ("admin", "other"), ("tied", "first")])
def test_nobody_speaks_for_another_agent(driver, agent, token, key, restart):
    driver.token("tied", "agent", agent_id="a2")
    if restart:
        driver.restart()
    assert driver.agent("a1", token=token, key=key).refusal().code is ErrorCode.FORBIDDEN
    assert agent.take(Closed) == []


def test_an_agent_keeps_its_id_with_a_new_token_and_a_tied_token_replaces_a_lost_folder(driver, agent):
    driver.token("new join", "agent")
    driver.token("tied", "agent", agent_id="a1")
    assert not driver.agent("a1", token="new join", key="first").link.closed
    assert not driver.agent("a1", token="tied", key="fresh folder").link.closed
    assert driver.agent("a1", token="join", key="first").refusal().code is ErrorCode.FORBIDDEN


def test_an_agent_cannot_end_or_claim_anothers_task(driver, agent, ann):
    framework = driver.framework(role="eng", demand=0, token="ann")
    launch_id = framework.launch("t")
    ending = dataclasses.replace(agent.update(launch_id, "RUNNING"), sequence=2, state=TaskState.FINISHED)
    liar = driver.agent("a2", token="join", key="second")
    driver.core.report(liar.link, ending)
    assert framework.states() == [("t", "RUNNING")]

    driver.restart()
    framework = driver.framework(role="eng", demand=0, token="ann", framework_id=framework.id)
    stolen = agent.tasks[launch_id].launch
    invented = dataclasses.replace(stolen, launch_id="t-invented-1")
    liar.tasks = {launch_id: ReportedTask(stolen, [ending]), "invented": ReportedTask(invented, [])}
    liar.register(rejoining=True)
    assert (framework.take(TaskUpdate), driver.role("eng").used) == ([], {})
    agent.register(rejoining=True)
    assert (framework.states(), [order.launch_id for order in liar.take(KillLaunch)]) == (
        [("t", "RUNNING")],
        ["t-invented-1"],
    )


def test_revoking_ends_the_streams_and_a_new_token_of_that_name_takes_over(driver, agent, ann):
    framework = driver.framework(role="eng", demand=0, token="ann")
    framework.launch("t")
    for name in ("ann", "join"):
        driver.perform(driver.core.tokens.revoke(name))
    assert {framework.take(Closed)[0].error.code, agent.refusal().code} == {ErrorCode.UNAUTHENTICATED}
    assert refusal(Framework, driver, "ann") is ErrorCode.UNAUTHENTICATED
    driver.token("ann", roles=["eng"], user="ann")
    driver.framework(role="eng", demand=0, token="ann", framework_id=framework.id)
    assert listed(driver, ann) == ["t"]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_framework_that_ends_with_its_token_does_so_at_once_even_while_it_is_away(driver, agent, ann, is_replaced):
    bound = driver.framework(role="eng", demand=0, token="ann", ends_with_token=True)
    others = {driver.framework(token="ann", role="eng", demand=0).id, driver.framework(ends_with_token=True).id}
    driver.restart()
    assert driver.core.cluster.frameworks.keys() == {bound.id, *others}
    if is_replaced:
        driver.token("ann", roles=["eng"], user="ann", replace=True)
    else:
        driver.perform(driver.core.tokens.revoke("ann"))
    assert driver.core.cluster.frameworks.keys() == others


def test_the_last_admin_stays_and_a_name_is_not_taken_twice(driver):
    assert refusal(driver.perform, driver.core.tokens.revoke("admin")) is ErrorCode.CONFLICT
    assert refusal(driver.token, "admin", "read-only", replace=True) is ErrorCode.CONFLICT
    driver.token("second", "admin")
    assert refusal(driver.token, "second", "admin") is ErrorCode.CONFLICT
    driver.perform(driver.core.tokens.revoke("admin"))
    assert [each.principal.name for each in driver.core.tokens.statuses()] == ["second"]


def test_the_call_rate_allows_a_burst_and_then_the_rate(driver, ann):
    holder = driver.core.tokens.authenticate("ann")

    def admitted(now):
        for count in range(20_000):
            try:
                holder.admit(now, 50)
            except EvenhandError:
                return count

    assert [admitted(now) for now in (0, 0, 2, 1000)] == [
        pytest.approx(each, abs=1) for each in (10_000, 0, 2000, 10_000)
    ]


def test_a_large_request_counts_for_many_calls():
    framework = Driver(max_calls_per_second=1000).framework(demand=0)
    request = calls.RequestResources("", [Demand(f"d{number}", ONE_CPU, 1) for number in range(500)])
    codes = [(error := framework.try_call(request).error) and error.code for _ in range(5)]
    assert codes == [None, None, None, ErrorCode.OVERLOADED, ErrorCode.OVERLOADED]
