"""Reasons hold for any state that random calls reach: there always is one, and lifting it is enough."""

import dataclasses
from collections import Counter

import pytest

from evenhand.model import ReasonKind
from tests.allocator.depth import DEEP, TIME_LIMIT
from tests.allocator.random_calls import CALLS, RandomCalls

pytestmark = TIME_LIMIT
BATCHES = range(100 if DEEP else 2)
_WALKS_PER_BATCH = 100


def seeds_of(batch):
    return range(batch * _WALKS_PER_BATCH, (batch + 1) * _WALKS_PER_BATCH)


def settled_states(seeds, looks):
    """Each walk is looked at several times, or once if looking spoils it."""
    for seed in seeds:
        calls = RandomCalls(seed)
        for look in range(looks):
            for _ in range(60 // looks):
                calls.make(calls.random.choice(CALLS))
            calls.make("full_cycle")
            print(f"seed {seed}, look {look}")
            yield calls


def everything_waiting(calls):
    return [waiting for name in calls.model.frameworks for waiting in calls.allocator.explain(name)]


@pytest.mark.parametrize("batch", BATCHES)
def test_open_demand_always_has_a_reason_and_every_agent_is_counted_once(batch):
    seen = Counter()
    for calls in settled_states(seeds_of(batch), looks=4):
        allocator = calls.allocator
        for name in calls.model.frameworks:
            entries = [pair for role in allocator.demand_of(name) for pair in role.entries or ()]
            explained = [waiting.demand.id for waiting in allocator.explain(name) if waiting.demand]
            assert explained == [demand.id for demand, status in entries if status.open != 0]
        for waiting in everything_waiting(calls):
            kinds = [reason.kind for reason in waiting.reasons]
            assert kinds and ReasonKind.READY not in kinds, waiting
            assert waiting.agents_with_room + sum(waiting.ruled_out.values()) == waiting.agents
            seen.update(kinds)
        assert not allocator.has_work
    assert len(seen) >= 13


def lift_limits(allocator, waiting):
    """By no more than the reasons say is enough."""
    for reason in waiting.reasons:
        policy = allocator.policy(reason.role)
        limit = {**policy.limit, reason.resource: reason.enough}
        allocator.set_policies({reason.role: dataclasses.replace(policy, limit=limit)}, force=True)


LIFTS = {
    ReasonKind.LIMIT: lift_limits,
    ReasonKind.FILTERED: lambda allocator, waiting: allocator.clear_filters(waiting.framework_id, [waiting.role]),
    ReasonKind.SUPPRESSED: lambda allocator, waiting: allocator.unsuppress(waiting.framework_id, [waiting.role]),
}


def is_stopped_alone_by(kind, waiting):
    """After a filter come the causes that rule out other agents, which do not matter to the filtered ones."""
    reasons = [each for each in waiting.reasons if kind is not ReasonKind.FILTERED or not each.agents]
    others = {each.kind for each in reasons} - {kind, ReasonKind.FAIR_SHARE}
    return waiting.reasons[0].kind is kind and not others


@pytest.mark.parametrize("batch", BATCHES)
def test_lifting_the_only_reason_brings_an_offer(batch):
    lifted = set()
    for seed in seeds_of(batch):
        calls = None
        for kind, lift in LIFTS.items():
            calls = calls or next(settled_states([seed], looks=1))
            if waiting := next((each for each in everything_waiting(calls) if is_stopped_alone_by(kind, each)), None):
                allocator = calls.allocator
                # Another framework under the same limit might be first in line.
                for name in calls.model.frameworks.keys() - {waiting.framework_id}:
                    allocator.set_paused(name, True)
                lift(allocator, waiting)
                offered = {offer.framework_id for offer in allocator.allocate(calls.model.now)}
                assert waiting.framework_id in offered, waiting
                lifted.add(kind)
                # Only a lift spoils the state, so only then is the walk made again.
                calls = None
    assert lifted == LIFTS.keys()
