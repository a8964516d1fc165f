import dataclasses
import math
import random

import pytest

from evenhand.allocator.placement.sharding import (
    MAX_LEAVING,
    ShardCandidate,
    ShardReason,
    assign,
    percent_range,
    percent_used,
)
from evenhand.model.shards import ShardSpec

NOW = 1000.0
LIGHT, PACKED = (0.0, 0.6), (0.7, 1.0)


def agent(name, percent=0, shard="", *, warm=False, in_service=True, since=0.0):
    return ShardCandidate(name, percent * 100, 10_000, warm, in_service, shard, since)


def owned(shards, agents, now=NOW, **options):
    """The agents of each shard, and under "" those of the shared pool."""
    groups = {}
    for name, owner in assign(shards, agents, now, **options).owners.items():
        groups[owner] = groups.get(owner, "") + name
    return groups


def applied(agents, assignment, now):
    owners = assignment.owners
    return [
        each if owners[each.id] == each.shard else each._replace(shard=owners[each.id], since=now) for each in agents
    ]


def test_percent_rounds_halves_up_and_both_ends_are_included():
    assert [percent_used(used, 1000) for used in (5, 25, 604, 605, 2000)] == [1, 3, 60, 61, 100]
    assert percent_used(0, 0) == 0
    assert percent_range(ShardSpec("s", utilization=(0.285, 0.57))) == (29, 57)
    agents = [agent("a", 19), agent("b", 20), agent("c", 60), agent("d", 61)]
    assert owned([ShardSpec("s", utilization=(0.2, 0.6))], agents) == {"s": "bc", "": "ad"}


def test_every_minimum_is_filled_before_any_shard_grows():
    shards = [ShardSpec("greedy"), ShardSpec("packed", utilization=PACKED, min_agents=2)]
    assignment = assign(shards, [agent("a", 0), agent("b", 50), agent("c", 10), agent("d", 69)], NOW)
    assert assignment.owners == {"a": "greedy", "b": "packed", "c": "greedy", "d": "packed"}
    assert (assignment.reasons["b"], assignment.shortfalls) == (ShardReason.BORROWED, {})


def test_a_minimum_takes_a_surplus_at_once_but_never_another_minimum():
    shards = [ShardSpec("new", utilization=PACKED, min_agents=3), ShardSpec("old", min_agents=2)]
    agents = [agent(name, load, "old", since=NOW) for name, load in zip("abcd", (0, 30, 10, 20), strict=True)]
    assert owned(shards, agents) == {"old": "ac", "new": "bd"}
    assert assign(shards, agents, NOW).shortfalls == {"new": 1}


def test_a_borrowed_agent_is_swapped_only_for_one_in_range():
    shards = [ShardSpec("s", utilization=LIGHT, min_agents=1), ShardSpec("other")]
    assert owned(shards, [agent("a", 100, "s"), agent("b", 70)]) == {"s": "a", "other": "b"}
    assert owned(shards, [agent("a", 100, "s"), agent("b", 60, "other")]) == {"other": "a", "s": "b"}


def test_a_maximum_holds_at_any_size_and_at_once():
    agents = [agent(f"{number:03}", shard="s", since=NOW) for number in range(500)]
    assignment = assign([ShardSpec("s", max_agents=2), ShardSpec("none", max_agents=0)], agents, NOW)
    assert {name: owner for name, owner in assignment.owners.items() if owner} == {"000": "s", "001": "s"}
    assert assignment.reasons["002"] is ShardReason.SHARDS_FULL


def test_ties_go_to_the_owner_then_by_load_then_by_id():
    light, packed = ShardSpec("s", utilization=LIGHT, max_agents=1), ShardSpec("s", utilization=PACKED, max_agents=1)
    assert owned([light], [agent("a", 0), agent("b", 50, "s")])["s"] == "b"
    assert owned([light], [agent("a", 50), agent("c", 10), agent("b", 10)])["s"] == "b"
    assert owned([packed], [agent("a", 70), agent("b", 90)])["s"] == "b"
    assert owned([ShardSpec("z"), ShardSpec("y")], [agent("a"), agent("b", shard="y")]) == {"z": "a", "y": "b"}


def test_warm_agents_come_first_only_where_preferred_and_only_in_range():
    agents = [agent("a", 0, warm=True), agent("b", 0), agent("c", 50, warm=True), agent("d", 90, warm=True)]
    assert owned([ShardSpec("s", utilization=LIGHT, prefer_warm=True, max_agents=2)], agents)["s"] == "ac"
    assert owned([ShardSpec("s", min_agents=1, max_agents=1)], agents)["s"] == "a"


def test_a_warm_agent_goes_to_the_shard_that_prefers_it_after_the_dwell_time():
    shards = [ShardSpec("plain"), ShardSpec("warm", prefer_warm=True, min_agents=1, max_agents=1)]
    agents = [agent("a", shard="warm", since=NOW - 10), agent("b", shard="plain", warm=True)]
    assert owned(shards, agents) == {"warm": "a", "plain": "b"}
    assert assign(shards, agents, NOW).next_due == NOW + 20
    assert owned(shards, agents, NOW + 20) == {"plain": "a", "warm": "b"}


def test_an_agent_out_of_service_keeps_a_place_that_nobody_needs():
    agents = [agent("a", shard="s", in_service=False), agent("b", 90), agent("c", in_service=False)]
    assert owned([ShardSpec("s", utilization=LIGHT, min_agents=1)], agents) == {"s": "ab", "": "c"}
    assert owned([ShardSpec("s", min_agents=1, max_agents=1)], agents) == {"s": "b", "": "ac"}
    assert assign([ShardSpec("s", min_agents=2)], agents, NOW).shortfalls == {"s": 1}


def test_an_agent_leaves_when_well_outside_the_range_and_past_the_dwell_time():
    shards = [ShardSpec("s", utilization=LIGHT)]
    agents = [agent("a", 65, "s"), agent("b", 66, "s"), agent("c", 99, "s", since=NOW - 1), agent("d", 0, since=NOW)]
    assignment = assign(shards, agents, NOW)
    assert [reason.name for reason in assignment.reasons.values()] == ["NEAR_RANGE", "NO_RANGE", "DWELLING", "IN_RANGE"]
    assert assignment.next_due == NOW + 29
    assert owned(shards, agents, NOW + 29) == {"s": "ad", "": "bc"}
    assert owned(shards, agents, changed=["s"]) == {"s": "d", "": "abc"}


def test_nothing_is_due_when_the_dwell_time_holds_nothing_back():
    shards = [ShardSpec("s", utilization=LIGHT, min_agents=2)]
    assert assign(shards, [agent("a", 0, "s", since=NOW), agent("b", 99, "s", since=NOW)], NOW).next_due == math.inf


def test_the_agents_of_a_dropped_shard_move_at_once():
    assert owned([ShardSpec("s", max_agents=1)], [agent(name, shard="gone", since=NOW) for name in "ab"])["s"] == "a"


def test_a_surge_takes_agents_away_in_steps():
    agents = [agent(str(number), 100, "s") for number in range(MAX_LEAVING + 7)]
    shards = [ShardSpec("s", utilization=LIGHT)]
    first = assign(shards, agents, NOW)
    assert list(first.owners.values()).count("s") == 7
    assert "s" not in owned(shards, applied(agents, first, NOW), first.next_due)


def random_cluster(rng):
    shards = []
    for number in range(rng.randint(1, 4)):
        ends = sorted(rng.choice((0, 1, rng.randint(0, 10) / 10)) for _ in range(2))
        least = rng.choice((0, rng.randint(0, 5)))
        most = rng.choice((None, least, least + rng.randint(0, 4)))
        shards.append(ShardSpec(f"s{number}", (), (), ends, rng.random() < 0.4, least, most))
    owners = ["", "gone", *(shard.name for shard in shards)]
    agents = [
        agent(
            f"a{number}",
            rng.choice((0, rng.randint(0, 100))),
            rng.choice(owners),
            warm=rng.random() < 0.3,
            in_service=rng.random() < 0.9,
            since=NOW - rng.randint(0, 60),
        )
        for number in range(rng.randint(0, 16))
    ]
    return shards, agents


def check_bounds(shards, agents, assignment):
    assert assignment.owners.keys() == assignment.reasons.keys() == {each.id for each in agents}
    assert set(assignment.owners.values()) <= {"", *(shard.name for shard in shards)}
    for shard in shards:
        members = [each for each in agents if assignment.owners[each.id] == shard.name]
        assert shard.max_agents is None or len(members) <= shard.max_agents
        serving = sum(each.in_service for each in members)
        assert assignment.shortfalls.get(shard.name, 0) == max(0, shard.min_agents - serving)
    unavoidable = sum(shard.min_agents for shard in shards) - sum(each.in_service for each in agents)
    assert sum(assignment.shortfalls.values()) == max(0, unavoidable)


def test_any_assignment_is_within_bounds_final_and_blind_to_the_order_of_agents():
    for seed in range(1000):
        rng = random.Random(seed)
        shards, agents = random_cluster(rng)
        dwell = rng.choice((0, 30))
        changed = [shard.name for shard in shards if rng.random() < 0.1]
        assignment = assign(shards, agents, NOW, dwell_seconds=dwell, changed=changed)
        check_bounds(shards, agents, assignment)
        assert assignment.next_due > NOW, seed
        shuffled = rng.sample(agents, len(agents))
        assert assign(shards, shuffled, NOW, dwell_seconds=dwell, changed=changed) == assignment, seed
        again = applied(agents, assignment, NOW)
        assert assign(shards, again, NOW, dwell_seconds=dwell).owners == assignment.owners, seed
        if assignment.next_due == math.inf:
            assert assign(shards, again, NOW + 1000).owners == assignment.owners, seed


def test_only_a_minimum_or_a_maximum_moves_an_agent_within_its_dwell_time():
    for seed in range(200):
        shards, agents = random_cluster(random.Random(seed))
        unbounded = {each.name: dataclasses.replace(each, min_agents=0, max_agents=None) for each in shards}
        owners = assign(list(unbounded.values()), agents, NOW).owners
        dwelling = [each for each in agents if each.shard in unbounded and each.since > NOW - 30]
        assert all(owners[each.id] == each.shard for each in dwelling), seed


def launch(rng, agents, waiting, packs):
    """Each owner puts its waiting tasks, of a tenth of an agent, on the agents it has now. They stay there."""
    for owner in waiting:
        while waiting[owner]:
            room = [each for each in agents if each.shard == owner and each.in_service and each.cpus_used <= 9000]
            if not room:
                break
            chosen = max(room, key=lambda each: each.cpus_used) if packs else rng.choice(room)
            agents[agents.index(chosen)] = chosen._replace(cpus_used=chosen.cpus_used + 1000)
            waiting[owner] -= 1


@pytest.mark.parametrize("dwell", [0, 30])
def test_with_steady_demand_moves_stop_though_owners_load_their_agents(dwell):
    moved_by_load = 0
    for seed in range(100):
        rng = random.Random(seed)
        shards, agents = random_cluster(rng)
        waiting = {owner: rng.randint(0, 40) for owner in ["", *(shard.name for shard in shards)]}
        now = NOW
        for step in range(60):
            before = agents
            assignment = assign(shards, agents, now, dwell_seconds=dwell)
            check_bounds(shards, agents, assignment)
            agents = applied(agents, assignment, now)
            moved_by_load += step > 0 and agents != before
            launch(rng, agents, waiting, packs=seed % 2)
            if agents == before and assignment.next_due == math.inf:
                break
            now += 10
        else:
            pytest.fail(f"agents still move with seed {seed}")
        assert applied(agents, assign(shards, agents, now + 3600), now) == agents, seed
    assert moved_by_load


def test_load_that_wavers_around_an_end_moves_an_agent_once():
    shards, agents, owners = [ShardSpec("s", utilization=LIGHT)], [agent("a")], []
    for step, load in enumerate([62, 60, 65, 58, 63, 60, 64]):
        now = NOW + 60 * step
        agents = [agents[0]._replace(cpus_used=load * 100)]
        agents = applied(agents, assign(shards, agents, now), now)
        owners.append(agents[0].shard)
    assert owners == ["", *"ssssss"]
