"""What must hold between an allocator and the plain model of it."""

import contextlib
import math
from collections import Counter

from evenhand.model.roles import is_within
from tests.allocator.plain_model import Holding, holds, quantities, usable


def snapshot(allocator, model):
    """Everything that can be read from outside."""
    return (
        allocator.total,
        allocator.policies,
        list(allocator.roles()),
        allocator.has_work,
        allocator.next_filter_end,
        [(allocator.demand_of(name), allocator.framework_usage(name)) for name in model.frameworks],
        [(list(allocator.offers_on(name)), allocator.agent_usage(name)) for name in model.agents],
    )


def check_books(allocator, model):
    """Nothing is created, lost or booked twice."""
    assert allocator.total == model.total()
    assert allocator.policies == model.policies
    for handle, holding in (model.offers | model.tasks).items():
        assert handle.resources == holding.resources
    _check_usage(allocator.usage(), model, lambda each: True)
    for name in model.agents:
        model.free(name)
        assert list(allocator.offers_on(name)) == [grant for grant, each in model.offers.items() if each.agent == name]
        _check_usage(allocator.agent_usage(name), model, lambda each, name=name: each.agent == name)
    for name in model.frameworks:
        _check_usage(allocator.framework_usage(name), model, lambda each, name=name: each.framework == name)
        _check_demand(allocator.demand_of(name), model, model.frameworks[name])
    for status in allocator.roles():
        _check_usage(status, model, lambda each, status=status: is_within(each.role, status.name))


def record_cycle(model, grants):
    """Books a cycle's offers, which must break no limit, guarantee, filter, suppression or demand."""
    before = model.shortfalls()
    if grants and model.owed() and not model.claim(grants[0].role):
        for _, role, entry, agent in model.possible_grants():
            wanted = (entry.shape or model.free(agent)).scalars
            assert not model.claim(role).keys() & wanted, f"{role} is owed, and should have gone first"
    for grant in grants:
        assert grant.serial > model.serial
        model.serial = grant.serial
        model.offers[grant] = _checked_offer(model, grant)
    assert not model.shortfalls() - before
    shaped = [(grant.framework_id, grant.role, grant.agent_id) for grant in grants if grant.entries]
    assert len(shaped) == len(set(shaped))


def check_offers_over_quota(allocator, model):
    before = snapshot(allocator, model)
    chosen = allocator.offers_over_quota()
    assert snapshot(allocator, model) == before
    assert len(set(chosen)) == len(chosen)
    with _without(model, chosen):
        left = model.shortfalls()
    for grant in model.offers.copy():
        with _without(model, set(chosen) ^ {grant}):
            if grant in chosen:
                assert model.shortfalls() - left, f"{grant} could have stayed"
            else:
                assert not left - model.shortfalls(), f"{grant} should have gone"
    return chosen


def check_offers_in_the_way(allocator, model, overdue):
    """For the state after a full cycle."""
    before = snapshot(allocator, model)
    chosen = allocator.offers_in_the_way(overdue)
    assert snapshot(allocator, model) == before
    assert len(set(chosen)) == len(chosen) and set(chosen) <= set(overdue)
    starving = {entry: framework for framework, _, entry in model.open_entries() if entry.shape}

    def served_without(grants):
        with _without(model, grants):
            return {entry for _, _, entry, _ in model.possible_grants() if entry in starving}

    # Returning an offer on an inactive agent can raise what is owed and so shut an entry out.
    if any(grant.agent_id in model.inactive for grant in overdue):
        return chosen
    helped = {
        entry
        for framework in set(starving.values())
        for entry in served_without([grant for grant in overdue if grant.framework_id != framework])
        if starving[entry] == framework
    }
    assert bool(chosen) == bool(helped)
    assert bool(served_without(chosen)) == bool(helped)
    if len(helped) == 1 and len({*starving.values()}) == 1:
        [entry] = helped
        assert all(grant.framework_id != starving[entry] for grant in chosen)
        if entry.count - model.offered(entry) == 1:
            for grant in chosen:
                assert entry not in served_without(set(chosen) - {grant}), f"{grant} could have stayed"
    return chosen


@contextlib.contextmanager
def _without(model, grants):
    offers = model.offers
    model.offers = {grant: each for grant, each in offers.items() if grant not in grants}
    try:
        yield
    finally:
        model.offers = offers


def _checked_offer(model, grant):
    offer = Holding(grant.framework_id, grant.role, grant.agent_id, grant.resources, grant.serial)
    assert offer.resources and usable(model.free(offer.agent), offer.role).contains(offer.resources)
    entries = [
        entry
        for framework, role, entry in model.open_entries()
        if (framework, role) == (offer.framework, offer.role)
        and model.admits(framework, entry, offer.agent, offer.resources)
    ]
    shaped = {entry.demand.id: entry for entry in entries if entry.shape}
    wanted = Counter()
    for name, units in grant.entries.items():
        assert name in shaped, f"{grant} serves an entry that is closed, filtered or constrained"
        entry = shaped[name]
        assert 0 < units <= entry.count - model.offered(entry)
        assert holds(offer.resources, entry.shape, entry.demand.ports)
        offer.units[entry] = units
        for _ in range(units):
            wanted += quantities(entry.shape) + Counter(ports=entry.demand.ports * 1000)
    assert not wanted - quantities(offer.resources)
    offer.classic = wanted != quantities(offer.resources)
    assert not offer.classic or any(not entry.shape for entry in entries), f"no entry may be given {grant}"
    return offer


def _check_usage(usage, model, belongs):
    for reported, holdings in ((usage.used, model.tasks), (usage.offered, model.offers)):
        amounts = [Counter(each.resources.flattened().scalars) for each in holdings.values() if belongs(each)]
        assert reported == sum(amounts, Counter())


def _check_demand(reported, model, framework):
    assert {each.role for each in reported} == framework.roles.keys()
    for each in reported:
        standing = framework.roles[each.role]
        assert (each.suppressed, each.entries is not None) == (standing.suppressed, standing.requested)
        for entry, (_, status) in zip(standing.entries if standing.requested else (), each.entries or (), strict=True):
            endless = entry.count == math.inf
            figures = (None, None) if endless else (entry.count, max(0, entry.count - model.offered(entry)))
            assert (status.id, status.count, status.open) == (entry.demand.id, *figures)
            assert status.fits_no_agent != any(
                model.passes_constraints(entry, name)
                and (not entry.shape or holds(usable(spec.resources, each.role), entry.shape, entry.demand.ports))
                for name, spec in model.agents.items()
            )
