"""A dry run leaves no trace, and foresees what the change then does. Each seed makes twin cores."""

import contextlib
import itertools
import os
from collections import Counter

import pytest

from evenhand.allocator.budget import finished
from evenhand.model import DemandEffect, EvenhandError, ReasonKind, Rescinded
from tests.master.driver import ADMIN
from tests.master.random_clusters import RandomCluster

SEEDS = range(5000 if os.environ.get("HYPOTHESIS_PROFILE") == "deep" else 150)
SIGNS = {DemandEffect.OFFERED: 1, DemandEffect.OFFERED_AFTER_EVICTION: 1, DemandEffect.LOSES_OFFERS: -1}


def question(cluster):
    return cluster.changes(), {"replace_all": cluster.random.random() < 0.2, "force": cluster.random.random() < 0.6}


def outcome_of(call):
    try:
        return call()
    except EvenhandError as error:
        return error.code, str(error)


def everything_seen(cluster):
    driver = cluster.driver
    history = driver.core.cluster.history
    inboxes = [repr(peer.inbox) for peer in (*cluster.agents, *cluster.frameworks)]
    return inboxes, driver.records, history.sequence, driver.core.next_wake, driver.core.explain(ADMIN, "")


def test_a_core_that_previews_stays_the_twin_of_one_that_does_not():
    for seed in SEEDS[: len(SEEDS) // 3]:
        asked, twin = RandomCluster(seed), RandomCluster(seed)
        (changes, options), _ = question(asked), question(twin)
        steps = asked.driver.core.operations.preview_roles(changes, **options)
        # The cluster goes on meanwhile, as it does on a real master.
        for _ in range(6):
            with contextlib.suppress(EvenhandError):
                list(itertools.islice(steps, 3))
            asked.move(1), twin.move(1)
        finished(steps)
        asked.move(8), twin.move(8)
        assert everything_seen(asked) == everything_seen(twin), seed


def on_offer(cluster):
    amounts = Counter()
    for status in cluster.driver.views.offers():
        amounts.update({(status.framework_id, name): amount for name, amount in status.offer.resources.scalars.items()})
    return amounts


def shapes_of(cluster):
    demand_of = cluster.driver.core.cluster.allocator.demand_of
    roles = {framework.id: role for framework in cluster.frameworks for role in demand_of(framework.id)}
    return {(key, demand.id): demand.shape for key, role in roles.items() for demand, _ in role.entries or ()}


def played_out(cluster):
    """Until the reviews have had their say, and their victims have ended."""
    cluster.driver.advance(0.3)
    victims = set(cluster.end_victims())
    return victims | played_out(cluster) if victims else victims


def check_prediction(seed, seen):
    changed, twin = RandomCluster(seed), RandomCluster(seed)
    for cluster in (changed, twin):
        cluster.decline_unwanted()
        # No back-off or minimum runtime is to end between the preview and the change's effects.
        cluster.driver.advance(7)
        changes, options = question(cluster)
    driver = changed.driver
    preview = outcome_of(lambda: finished(driver.core.operations.preview_roles(changes, **options)))
    for framework in changed.frameworks:
        framework.take(Rescinded)
    under_way = {task.launch.launch_id for task in driver.core.cluster.tasks.values() if task.kill}
    result = outcome_of(lambda: driver.operations.update_roles(changes, **options))
    if isinstance(preview, tuple):
        assert preview == result
        seen["refused"] += 1
        return
    assert result == (list(preview.changed), len(preview.rescinded)) and not preview.cut_short
    rescinded = {each.offer_id for framework in changed.frameworks for each in framework.take(Rescinded)}
    assert {each.offer.id for each in preview.rescinded} == rescinded
    evicted = played_out(changed) - played_out(twin) - under_way
    assert {each.update.launch_id for each in preview.evicted} == evicted
    expected = on_offer(twin)
    for each in (*preview.starting, *preview.stopping):
        sign = SIGNS.get(each.effect, 0)
        expected.update({(each.framework_id, name): sign * amount for name, amount in each.amounts.items()})
        seen[each.effect] += 1
        if each.effect is DemandEffect.BLOCKED:
            check_why_agrees(driver, each, seen)
    # A task whose default memory changes is neither gained nor lost.
    resized = {key[0] for key, shape in shapes_of(twin).items() if shapes_of(changed)[key] != shape}
    actual = on_offer(changed)
    for framework_id in resized:
        expected[framework_id, "mem"] = actual[framework_id, "mem"]
    assert expected == actual
    seen.update(resized=len(resized))
    seen.update(rescinded=len(rescinded), evicted=len(evicted))


def check_why_agrees(driver, blocked, seen):
    """Where there is room, `why` names a limit or a guarantee too."""
    [waiting] = [
        each
        for each in driver.core.explain(ADMIN, blocked.framework_id)[0].waiting
        if (each.demand and each.demand.id) == (blocked.demand and blocked.demand.id)
    ]
    assert blocked.reasons
    if waiting.agents_with_room:
        assert {ReasonKind.LIMIT, ReasonKind.GUARANTEE} & {reason.kind for reason in waiting.reasons}
        seen["why agrees"] += 1


def test_the_change_does_what_was_foreseen():
    seen = Counter()
    for seed in SEEDS:
        try:
            check_prediction(seed, seen)
        except AssertionError as failure:
            pytest.fail(f"seed {seed}: {failure}")
    assert {name for name, count in seen.items() if count} >= {"refused", "rescinded", "evicted", "resized", *SIGNS}
    assert seen["why agrees"] and seen[DemandEffect.UNBLOCKED]
