"""Shards: handovers, what members are told, and what outlasts the master."""

import pytest

from evenhand.master.core.events.reader import HistoryReader
from evenhand.master.core.shards import planning
from evenhand.master.core.stored import decode_state
from evenhand.master.core.stored.restoring import restorable
from evenhand.master.core.stored.usage import SAVE_EVERY_SECONDS
from evenhand.model import (
    AgentSpec,
    ErrorCode,
    EvenhandError,
    FrameworkSpec,
    ReasonKind,
    Rescinded,
    Resources,
    ShardChanged,
    ShardMode,
    ShardSpec,
    calls,
)
from evenhand.model.agent_messages import KillLaunch, Register
from evenhand.model.history import KINDS
from tests.master.driver import ADMIN, Agent, task


def quick(**options):
    return ShardSpec("quick", **{"roles": ["nb"], "min_agents": 1, "max_agents": 1} | options)


def versions_and_agents(driver):
    return {shard.spec.name: (shard.version, sorted(shard.agents)) for shard in driver.views.shards()}


def events(driver, about="", kinds=("shard",)):
    return [each for each in HistoryReader(driver.core.cluster, ADMIN, about, kinds, "", None).catch_up() if each]


def offered(framework):
    return sorted(offer.agent_id for offer in framework.offers())


def why(driver, name):
    [answer] = driver.core.explain(ADMIN, name)
    return answer


@pytest.fixture
def agents(driver):
    return [driver.agent(name) for name in ("a1", "a2", "a3")]


@pytest.fixture
def rounds(monkeypatch):
    made, assign = [], planning.assign
    monkeypatch.setattr(planning, "assign", lambda *given, **more: made.append(given) or assign(*given, **more))
    return made


def test_a_handover_rescinds_offers_and_leaves_tasks_running(driver):
    agent, outsider = driver.agent(), driver.framework("batch", demand=0)
    agent.update(outsider.launch("t"), "RUNNING")
    outsider.request(3)
    [offer], member = outsider.offers(), driver.framework("notebook", "nb/ann", demand=3)
    [status] = driver.operations.set_shards([quick()], "admin")
    assert (status.version, status.agents, status.shortfall) == (1, {"a1": "its load is in the range"}, 0)
    assert [each.offer_id for each in outsider.take(Rescinded)] == [offer.id]
    assert (offered(member), offered(outsider), agent.take(KillLaunch)) == (["a1"], [], [])
    assert (member.take(ShardChanged), outsider.take(ShardChanged)) == (
        [ShardChanged("quick", 1, ("a1",), (), True)],
        [],
    )
    assert [each.shard for each in driver.views.agents()] == ["quick"]
    assert [each.demand[0].shard for each in driver.views.frameworks()] == ["", "quick"]
    assert "it is in no shard, and 1 agent is kept for shards" in why(driver, "batch").waiting[0].summary
    assert "It is in the hard shard 'quick': its load is in the range." in why(driver, "a1").summary
    assert "Its agent is in shard 'quick'." in why(driver, "t").summary


def test_a_new_member_loses_its_offers_outside_and_a_dropped_shard_frees_everyone(driver, agents):
    member = driver.framework("notebook", "nb")
    assert offered(member) == ["a1", "a2", "a3"]
    driver.operations.set_shards([quick()])
    assert (len(member.take(Rescinded)), offered(member)) == (3, ["a1"])
    driver.operations.set_shards([])
    assert member.take(ShardChanged)[-1] == ShardChanged("quick", 1, (), (), True)
    assert offered(member) == ["a1", "a2", "a3"]
    assert not [key for key in driver.records if key.startswith(("shard", "place"))]


def test_a_handover_clears_the_back_off(driver):
    driver.agent()
    member = driver.framework("notebook", "nb")
    member.decline(member.offers(), 0)
    driver.operations.set_shards([quick()])
    assert offered(member) == ["a1"]


def test_a_soft_shard_lends_what_its_members_leave(driver):
    driver.agent()
    driver.operations.set_shards([quick(mode=ShardMode.SOFT)])
    assert offered(driver.framework(demand=1)) == ["a1"]


def test_a_framework_joins_by_its_name_and_leaves_by_changing_it(driver, agents):
    driver.operations.set_shards([quick(roles=[], frameworks=["spark"])])
    framework = driver.framework("spark")
    assert (offered(framework), framework.take(ShardChanged)) == (["a1"], [ShardChanged("quick", 1, ("a1",), (), True)])
    framework.call(calls.UpdateFramework(FrameworkSpec("flink")))
    assert (len(framework.take(Rescinded)), offered(framework)) == (1, ["a2", "a3"])
    assert framework.take(ShardChanged) == [ShardChanged("quick", 1, (), (), True)]


def test_a_new_agent_is_offered_to_nobody_until_it_is_assigned(driver):
    driver.operations.set_shards([quick()])
    outsider, member = driver.framework("batch"), driver.framework("notebook", "nb", demand=1)
    driver.agent("a1")
    driver.agent("a2")
    assert offered(outsider) == offered(member) == []
    assert why(driver, "notebook").waiting[0].reasons[0].kind is ReasonKind.OUTSIDE_SHARD
    assert "agent a1 has yet to be assigned" in why(driver, "batch").waiting[0].summary
    driver.advance(0.2)
    assert (offered(outsider), offered(member), outsider.take(Rescinded)) == (["a2"], ["a1"], [])
    assert member.take(ShardChanged) == [ShardChanged("quick", 1, (), (), True), ShardChanged("quick", 2, ("a1",), ())]


def test_load_moves_an_agent_after_the_dwell_time_and_nothing_else_raises_the_version(driver, agents):
    spec = quick(utilization=(0, 0.5))
    driver.operations.set_shards([spec])
    member = driver.framework("notebook", "nb", demand=4)
    member.accept(member.offers(), *(task(f"t{number}") for number in range(4)))
    driver.advance(29)
    assert versions_and_agents(driver) == {"quick": (1, ["a1"])}
    driver.advance(2)
    assert member.take(ShardChanged)[1:] == [ShardChanged("quick", 2, ("a2",), ("a1",))]
    records = dict(driver.records)
    driver.operations.set_shards([spec])
    driver.advance(SAVE_EVERY_SECONDS - 60)
    assert (versions_and_agents(driver), driver.records, member.take(ShardChanged)) == (
        {"quick": (2, ["a2"])},
        records,
        [],
    )
    assert driver.core.cluster.stats.shard_moves == 3


def test_rounds_are_coalesced_and_run_only_while_there_are_shards(driver, rounds):
    agent, framework = driver.agent(resources="cpus:99;mem:99999"), driver.framework("notebook", "nb", demand=0)
    agent.update(framework.launch("before"), "RUNNING")
    driver.advance(120)
    assert rounds == []
    driver.operations.set_shards([quick()])
    driver.advance(1)
    rounds.clear()
    for number in range(20):
        framework.launch(f"t{number}")
    driver.advance(59)
    assert len(rounds) == 1
    driver.advance(60)
    assert len(rounds) == 2
    driver.operations.set_shards([])
    framework.call(calls.Teardown())
    driver.advance(100)
    rounds.clear()
    driver.advance(600)
    assert rounds == []


def test_a_short_absence_moves_nothing_but_a_long_one_or_a_drain_does(driver, agents):
    driver.operations.set_shards([quick()])
    agents[0].disconnect()
    driver.advance(59)
    assert versions_and_agents(driver) == {"quick": (1, ["a1"])}
    driver.advance(2)
    assert versions_and_agents(driver) == {"quick": (2, ["a2"])}
    driver.operations.drain_agent("a2", 5)
    driver.advance(1)
    assert versions_and_agents(driver) == {"quick": (3, ["a3"])}
    driver.operations.remove_agent("a3")
    driver.advance(1)
    outsider, member = driver.framework("batch"), driver.framework("notebook", "nb")
    agents[0].register()
    driver.advance(1)
    assert (versions_and_agents(driver), offered(outsider), offered(member)) == ({"quick": (5, ["a1"])}, [], ["a1"])
    assert "place/a3" not in driver.records


def test_an_agent_that_comes_back_changed_is_still_its_shards(driver, agents):
    driver.operations.set_shards([quick()])
    member = driver.framework("notebook", "nb", demand=0)
    driver.agent("a1", "cpus:8;mem:4096")
    member.request(8)
    assert [(offer.agent_id, offer.entries) for offer in member.offers()] == [("a1", {"work": 8})]


def test_a_shortfall_is_reported_once_and_each_kind_of_event_can_be_found(driver):
    driver.agent()
    assert driver.operations.set_shards([quick(min_agents=2, max_agents=2)], "admin")[0].shortfall == 1
    member = driver.framework("notebook", "nb", demand=0)
    driver.advance(300)
    driver.agent("a2")
    driver.agent("a3", "cpus:8")
    driver.advance(1)
    member.request(1, Resources.of(cpus=8))
    assert "Raise the shard's max_agents" in why(driver, "notebook").waiting[0].summary
    driver.operations.set_shards([], "admin")
    assert [(each.kind, each.count) for each in events(driver, kinds=["shard.short", "shard.filled"])] == [
        ("shard.short", 1),
        ("shard.filled", 1),
    ]
    assert {each.kind for each in events(driver, "quick")} == {kind for kind in KINDS if kind.startswith("shard.")}
    assert [each.details["shard"] for each in events(driver, "a2")] == ["quick", ""]


@pytest.mark.parametrize("from_backup", [False, True])
def test_a_new_master_keeps_owners_and_versions_and_moves_nothing_while_agents_are_awaited(driver, agents, from_backup):
    specs = [quick(utilization=(0, 0.5), prefer_warm=True), ShardSpec("a", frameworks=["x"], max_agents=0)]
    driver.operations.set_shards(specs)
    driver.operations.drain_agent("a1", 0)
    driver.advance(100)
    before = versions_and_agents(driver)
    assert before["quick"] == (2, ["a2"])
    driver.records = restorable(driver.records, driver.now) if from_backup else driver.records
    driver.restart()
    assert [shard.spec for shard in driver.views.shards()] == specs
    outsider, member = driver.framework("batch"), driver.framework("notebook", "nb")
    driver.agent("warm", warm="true")
    agents[1].register(rejoining=True)
    driver.operations.set_shards(specs)
    driver.advance(5)
    assert (versions_and_agents(driver), offered(outsider), offered(member)) == (before, ["warm"], ["a2"])
    for agent in agents[::2]:
        agent.register(rejoining=True)
    driver.advance(1)
    assert versions_and_agents(driver)["quick"] == (3, ["warm"])


def test_a_full_disk_refuses_new_shards_but_stops_no_move(driver, agents):
    driver.operations.set_shards([quick()])
    member, driver.disk_is_full = driver.framework("notebook", "nb", demand=0), True
    with pytest.raises(EvenhandError) as refusal:
        driver.operations.set_shards([])
    assert (refusal.value.code, versions_and_agents(driver)) == (ErrorCode.NOT_STORED, {"quick": (1, ["a1"])})
    agents[0].disconnect()
    driver.advance(100)
    member.request(1)
    assert offered(member) == ["a2"]
    driver.disk_is_full = False
    driver.advance(6)
    driver.restart()
    assert versions_and_agents(driver) == {"quick": (2, ["a2"])}


def test_nothing_changes_before_it_is_stored_and_what_happens_meanwhile_is_not_lost(driver, agents):
    outcomes, driver.disk_is_stuck = [], True
    driver.core.journal.run(driver.core.operations.set_shards([quick()]), outcomes.append)
    driver.core.journal.run(driver.core.operations.remove_agent("a1"))
    driver.advance(5)
    assert (outcomes, versions_and_agents(driver)) == ([], {})
    driver.writes.reverse()
    driver.disk_is_stuck = False
    driver.advance(1)
    assert versions_and_agents(driver) == {"quick": (2, ["a2"])}


def test_a_large_handover_goes_in_slices_between_which_the_master_works(driver):
    for number in range(600):
        agent = Agent(driver, AgentSpec(f"a{number}", Resources.of(cpus=1)))
        driver.core.report(driver.core.open_agent_link("admin", agent), Register(agent.spec))
        driver.settle()
    core, sizes = driver.core, [0]
    core.journal.run(core.operations.set_shards([quick(max_agents=None)]))
    while core.has_slow_work or (writes := core.journal.take_writes()):
        if core.has_slow_work:
            core.do_slow_work()
        else:
            core.journal.settle(*writes)
        sizes.append(len(core.cluster.shards.places))
    assert sorted(set(sizes)) == list(range(0, 601, 100))
    assert [each.kind for each in events(driver)] == ["shard.configured", "shard.changed"]


def test_shards_that_contradict_each_other_are_refused_and_so_are_damaged_records(driver):
    with pytest.raises(EvenhandError, match="listed by both"):
        driver.operations.set_shards([quick(), ShardSpec("other", ["nb"])])
    driver.operations.set_shards([quick()])
    for key, record in [("shard/other", driver.records["shard/quick"]), ("shard-version/quick", b'{"version": "1"}')]:
        with pytest.raises(EvenhandError, match="damaged"):
            decode_state(driver.records | {key: record})


@pytest.mark.parametrize(("given", "order"), [("n", "abcn"), ("b", "abc"), ("na", "nabc"), ("cnba", "cnba")])
def test_other_shards_can_be_kept_in_their_order(driver, given, order):
    driver.operations.set_shards([ShardSpec(name, roles=[name]) for name in "abc"])
    shards = driver.operations.set_shards([ShardSpec(name, max_agents=1) for name in given], keep_others=True)
    assert [(each.spec.name, each.spec.max_agents) for each in shards] == [
        (name, 1 if name in given else None) for name in order
    ]


def test_a_kept_shard_keeps_its_members_too(driver):
    driver.operations.set_shards([ShardSpec("old", roles=["eng"])])
    with pytest.raises(EvenhandError, match="listed by both 'old' and 'new'"):
        driver.operations.set_shards([ShardSpec("new", roles=["eng"])], keep_others=True)
