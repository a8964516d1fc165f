"""Reasons and events, as the SDK gives them."""

import asyncio
import contextlib

import pytest

from evenhand.client import Framework, Operator
from evenhand.model import Demand, ErrorCode, EvenhandError, ReasonKind, Resources, SubjectKind, Waiting
from evenhand.model.history import NEW_MASTER
from tests.client.rig import events_until, two_masters
from tests.waiting import PATIENCE_SECONDS

SHAPE = Resources.of(cpus=1)


async def roles_in_events(operator, **selection):
    return [event.role async for event in operator.events(**{"kinds": ["role"]} | selection)]


async def next_of(events):
    async with asyncio.timeout(PATIENCE_SECONDS):
        event = await anext(events)
    return event.role or event.kind


async def test_a_framework_and_an_operator_hear_why_demand_waits(rig):
    await rig.add_agent()
    async with Framework("eng", roles=["eng"], master=rig.config) as framework:
        await framework.request([Demand("work", SHAPE, 1), Demand("huge", Resources.of(cpus=99), 1)])
        offer = await anext(framework)
        with pytest.raises(EvenhandError, match="reason: must be text"):
            await framework.decline(offer, reason=None)
        await framework.decline(offer, refuse_seconds=600, reason="the data is elsewhere")
        *_, told = await events_until(framework, lambda event: isinstance(event, Waiting) and event.demand.id == "work")
        assert (told.reasons[0].kind, told.declined) == (ReasonKind.FILTERED, "the data is elsewhere")

        assert [each.kind for each in await rig.ask("why", "eng")] == [SubjectKind.FRAMEWORK, SubjectKind.ROLE]
        (role,) = await rig.ask("why", "eng", kind=SubjectKind.ROLE, max_entries=1)
        assert (role.kind, len(role.waiting), role.more) == (SubjectKind.ROLE, 1, 1)
        with pytest.raises(EvenhandError, match="kind: must be a SubjectKind"):
            await rig.ask("why", "eng", kind="role")


async def test_events_are_selected_and_resumed(rig):
    async with Operator(rig.config) as operator:
        for name in ("a", "b", "a/c"):
            await operator.set_role(name, weight=2)
        first, *_ = [event async for event in operator.events(kinds=["role.changed"])]
        assert await roles_in_events(operator, about="a") == ["a", "a/c"]
        assert await roles_in_events(operator, cursor=first.cursor) == ["b", "a/c"]
        assert await roles_in_events(operator, latest=1) == ["a/c"]
        assert await roles_in_events(operator, latest=0) == []
        with pytest.raises(EvenhandError, match="kinds: must be a list"):
            await roles_in_events(operator, kinds="role")


async def test_following_misses_and_repeats_nothing_across_a_cut_and_a_restart(rig):
    await rig.ask("set_role", "before", weight=2)
    async with (
        Operator(rig.proxied) as operator,
        contextlib.aclosing(operator.events(kinds=["role"], latest=1, follow=True)) as events,
    ):
        assert await next_of(events) == "before"
        rig.proxy.cut()
        for name in ("cut", "also-cut"):
            await rig.ask("set_role", name, weight=2)
        assert [await next_of(events), await next_of(events)] == ["cut", "also-cut"]
        await rig.restart_master()
        await rig.ask("set_role", "after", weight=2)
        assert [await next_of(events), await next_of(events)] == [NEW_MASTER, "after"]


async def test_following_goes_on_with_the_next_leader(tmp_path):
    async with (
        two_masters(tmp_path) as pair,
        Operator(pair.config) as operator,
        contextlib.aclosing(operator.events(kinds=["master.leading"], follow=True)) as events,
    ):
        assert await next_of(events) == "master.leading"
        await pair.stop_leader()
        assert [await next_of(events), await next_of(events)] == [NEW_MASTER, "master.leading"]


async def test_following_does_not_wait_for_a_master_that_never_answered(rig):
    await rig.stop_master()
    async with Operator(rig.config) as operator:
        with pytest.raises(EvenhandError) as refusal:
            await next_of(operator.events(follow=True))
    assert refusal.value.code is ErrorCode.UNAVAILABLE
