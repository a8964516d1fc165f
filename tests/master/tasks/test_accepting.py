import pytest

from evenhand.model import Demand, DemandStatus, ErrorCode, EvenhandError, Ranges, Resources, TaskSpec, calls
from evenhand.model.agent_messages import Launch
from evenhand.wire.scheduler import read_events, write_events
from tests.master.driver import ONE_CPU, task


def two_offers_on_one_agent(driver):
    agent, framework = driver.agent(), driver.framework(demand=1)
    framework.request(2)
    offers = framework.offers()
    assert len(offers) == 2
    return agent, framework, offers


def test_a_launch_reaches_the_agent_and_is_charged(driver):
    agent, framework = driver.agent(), driver.framework(role="eng")
    [result] = framework.accept(framework.offers(), task("t")).launches
    [launch] = agent.take(Launch)
    assert (launch.launch_id, launch.role, launch.resources) == (result.launch_id, "eng", ONE_CPU)
    assert driver.role("eng").used == {"cpus": 1000, "mem": 128_000}


def test_offers_on_one_agent_are_pooled(driver):
    _, framework, offers = two_offers_on_one_agent(driver)
    [result] = framework.accept(offers, task("big", ONE_CPU + ONE_CPU)).launches
    assert result.resources == ONE_CPU + ONE_CPU


def test_a_task_that_does_not_fit_fails_alone_and_reopens_its_unit(driver):
    driver.agent()
    framework = driver.framework(demand=2)
    reply = framework.accept(framework.offers(), task("huge", Resources.of(cpus=3)), task("small"))
    huge, small = reply.launches
    assert (huge.error.code, huge.error.field) == (ErrorCode.DOES_NOT_FIT, "tasks[0].resources")
    assert small.launch_id
    assert framework.states() == [("huge", "ERROR")]
    assert reply.demand == [DemandStatus("work", 1, 1)]
    assert [offer.entries for offer in framework.offers()] == [{"work": 1}]


def test_a_task_without_resources_takes_the_shape_and_ports_of_its_entry(driver):
    driver.agent(resources="cpus:4;mem:4096;ports:[100-109]")
    framework = driver.framework(demand=0)
    framework.call(calls.RequestResources("", [Demand("web", ONE_CPU, 2, ports=2)]))
    first, second = framework.accept(framework.offers(), TaskSpec("a", "true"), TaskSpec("b", "true")).launches
    assert (list(first.resources.ports), list(second.resources.ports)) == ([100, 101], [102, 103])
    assert first.resources.scalars == ONE_CPU.scalars


def test_two_tasks_cannot_name_the_same_port(driver):
    driver.agent(resources="cpus:4;mem:4096;ports:[80-90]")
    framework, web = driver.framework(), Resources.parse("cpus:1;ports:[80]")
    first, second = framework.accept(framework.offers(), task("a", web), task("b", web)).launches
    assert (first.error, second.error.code) == (None, ErrorCode.DOES_NOT_FIT)


def test_an_offer_shows_reserved_resources_as_part_of_the_whole(driver):
    agent = driver.agent(resources="cpus:2;mem:1024;cpus(eng):3;cpus(ops):5")
    framework = driver.framework(role="eng/web")
    [offer] = framework.offers()
    assert (offer.resources, offer.reservations) == (Resources.of(cpus=5, mem=1024), {"eng": Resources.of(cpus=3)})
    framework.accept([offer], task("t", Resources.of(cpus=4)))
    assert agent.take(Launch)[0].resources == Resources.parse("cpus:1;mem:409;cpus(eng):3")


def test_an_offer_is_spent_once(driver):
    driver.agent()
    framework = driver.framework()
    offers = framework.offers()
    framework.accept(offers, task("first"))
    [result] = framework.accept(offers, task("second")).launches
    assert result.error.code is ErrorCode.OFFER_GONE
    assert framework.states() == [("second", "DROPPED")]
    assert driver.used["cpus"] == 1000


def test_only_its_owner_can_answer_an_offer(driver):
    driver.agent()
    owner, thief = driver.framework("owner"), driver.framework("thief")
    offers = owner.offers()
    thief.decline(offers)
    assert thief.accept(offers, task("stolen")).launches[0].error.code is ErrorCode.OFFER_GONE
    assert owner.accept(offers, task("own")).launches[0].error is None


def test_one_stale_offer_drops_every_task_and_returns_the_good_offers(driver):
    _, framework, offers = two_offers_on_one_agent(driver)
    framework.decline(offers[1:], 0)
    reply = framework.accept(offers, task("a"), task("b"))
    assert [result.error.field for result in reply.launches] == ["offer_ids[1]"] * 2
    assert driver.used == {}
    driver.advance(0.1)
    assert [offer.entries for offer in framework.offers()] == [{"work": 2}]


@pytest.mark.parametrize(
    ("make_call", "code", "field"),
    [
        (lambda ids: calls.Accept([], [task("t")]), ErrorCode.INVALID, "offer_ids"),
        (lambda ids: calls.Accept([ids[0], ids[0]], [task("t")]), ErrorCode.INVALID, "offer_ids"),
        (lambda ids: calls.Accept(ids, [task("t")]), ErrorCode.INVALID, "offer_ids"),
        (lambda ids: calls.Accept([ids[0], "nonsense"], [task("t")]), ErrorCode.INVALID, "offer_ids[1]"),
        (lambda ids: calls.Decline([ids[0], ""]), ErrorCode.INVALID, "offer_ids[1]"),
        (lambda ids: calls.Decline(ids, float("nan")), ErrorCode.INVALID, "refuse_seconds"),
        (lambda ids: calls.Accept(ids[:1], [], -1), ErrorCode.INVALID, "refuse_seconds"),
        (lambda ids: calls.Accept(ids[:1], [task("t"), task("t")]), ErrorCode.CONFLICT, "tasks[1].id"),
        (lambda ids: calls.Accept(ids[:1], [task("t"), TaskSpec("u", "x")]), ErrorCode.INVALID, "tasks[1].resources"),
        (lambda ids: calls.RequestResources("other", []), ErrorCode.INVALID, "role"),
        (lambda ids: calls.RequestResources("", [Demand("a"), Demand("a")]), ErrorCode.INVALID, "entries[1].id"),
        (lambda ids: calls.Suppress(["*", "a//b"]), ErrorCode.INVALID, "roles[1]"),
        (lambda ids: calls.Kill(""), ErrorCode.INVALID, "task_id"),
        (lambda ids: calls.Reconcile(["a\n"]), ErrorCode.INVALID, "task_ids[0]"),
    ],
)
def test_a_bad_call_names_its_field_and_changes_nothing(driver, make_call, code, field):
    driver.agent("a1"), driver.agent("a2")
    framework = driver.framework()
    ids = [offer.id for offer in framework.offers()]
    before = list(driver.views.offers()), list(driver.views.frameworks())
    error = framework.try_call(make_call(ids)).error
    assert (error.code, error.field) == (code, field)
    assert (list(driver.views.offers()), list(driver.views.frameworks())) == before
    assert framework.inbox == []


def test_ports_may_be_left_in_more_pieces_than_a_task_may_name(driver):
    driver.agent(resources="cpus:8;mem:4096;ports:[20000-30000]")
    framework = driver.framework()
    combs = [Ranges((port, port) for port in range(start, start + 1600, 2)) for start in range(20001, 29000, 1600)]
    tasks = [task(f"t{n}", ONE_CPU + Resources(ranges={"ports": comb})) for n, comb in enumerate(combs)]
    framework.accept(framework.offers(), *tasks, seconds=0)
    [offer] = read_events(write_events(framework.offers()))
    assert len(offer.resources.ports.spans) == 4801
    with pytest.raises(EvenhandError, match="4801 ranges or members; the maximum is 4096"):
        task("all", offer.resources)
