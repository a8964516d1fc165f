"""Packed vectors, agent sets, the fit index and deadlines, each against the plain thing that it replaces."""

import math

from hypothesis import given
from hypothesis import strategies as st

from evenhand.allocator.placement.agent_sets import AgentSet, Scope
from evenhand.allocator.placement.fit_index import FitIndex
from evenhand.allocator.resources import vectors
from evenhand.allocator.state.deadlines import Deadlines

amounts = st.integers(0, 3) | st.sampled_from([vectors.MAX_SUM, vectors.LANE_MAX - 1, vectors.LANE_MAX])
lanes = st.tuples(amounts, amounts, amounts)
small_lanes = st.tuples(*[st.integers(0, 3)] * 3)
slots = st.sets(st.sampled_from([0, 1, 2, 1023, 1024, 1025, 2047, 5000]))


def packed(values):
    return sum(value << index * vectors.LANE_BITS for index, value in enumerate(values))


def agent_set(members):
    return AgentSet.from_mask(sum(1 << slot for slot in members))


@given(lanes, lanes)
def test_vectors_work_lane_by_lane(left, right):
    a, b, pairs = packed(left), packed(right), list(zip(left, right, strict=True))
    assert vectors.fits(a, b) == all(x <= y for x, y in pairs)
    assert vectors.lane_min(a, b) == packed(map(min, pairs))
    assert vectors.lane_max(a, b) == packed(map(max, pairs))
    assert vectors.excess(a, b) == packed(max(0, x - y) for x, y in pairs)
    assert vectors.overlap(a, b) == any(map(all, pairs))
    assert not a or vectors.times(a, b) == min(y // x for x, y in pairs if x)


@given(slots, slots)
def test_an_agent_set_is_a_set(added, discarded):
    agents = AgentSet()
    for slot in added:
        agents.add(slot)
    for slot in discarded:
        agents.discard(slot)
    assert sorted(agents.slots()) == sorted(added - discarded)
    assert agents == agent_set(added - discarded)
    assert {slot for slot in added | discarded if agents.has(slot)} == added - discarded


@given(slots, st.none() | slots, slots, slots)
def test_a_scope_admits_agents_within_it_that_are_neither_hidden_nor_withheld(agents, within, hidden, withheld):
    scope = Scope(None if within is None else agent_set(within), agent_set(withheld))
    scope.hidden = agent_set(hidden)
    admitted = sorted((agents if within is None else agents & within) - hidden - withheld)
    assert list(scope.each(agent_set(agents))) == sorted(filter(scope.admits, agents)) == admitted
    assert scope.first(agent_set(agents)) == min(admitted, default=None)


@given(st.lists(st.tuples(small_lanes, st.booleans()), max_size=30), small_lanes)
def test_the_fit_index_yields_every_agent_that_fits_tightest_first(agents, need):
    index = FitIndex()
    for slot, (free, _) in enumerate(agents):
        index.add(slot, packed(free))
    for slot, (free, stays) in enumerate(agents):
        if not stays:
            index.remove(slot, packed(free))
    fitting = [
        (free[::-1], slot)
        for slot, (free, stays) in enumerate(agents)
        if stays and all(x <= y for x, y in zip(need, free, strict=True))
    ]
    found = []
    assert index.find(packed(need), lambda group: found.extend(group.slots())) is None
    assert found == [slot for _, slot in sorted(fitting)]


@given(st.lists(st.tuples(st.sampled_from("sssbcp"), st.integers(0, 3), st.integers(0, 9))), st.sampled_from([1, 30]))
def test_deadlines_hold_one_time_per_key(calls, rounds):
    deadlines, plain = Deadlines(), {}
    for call, key, time in calls * rounds:
        if call == "s":
            deadlines.set(key, time)
            plain[key] = time
        elif call == "b":
            deadlines.bring_forward(key, time)
            plain[key] = min(time, plain.get(key, time))
        elif call == "c":
            deadlines.cancel(key)
            plain.pop(key, None)
        else:
            earliest, due = min(plain.values(), default=math.inf), deadlines.pop_due(time)
            assert due is None if earliest > time else plain.pop(due) == earliest
        assert deadlines.get(key) == plain.get(key)
    assert deadlines.earliest == min(plain.values(), default=math.inf)
    assert [plain[key] for key in iter(lambda: deadlines.pop_due(math.inf), None)] == sorted(plain.values())
