"""No owner uses up what all share, and waiting is free. Work is counted, on the real cores in virtual time."""

import asyncio
import math

import pytest

from evenhand.agent.core import Exited
from evenhand.frameworks.jobs import JobSpec, JobState
from evenhand.frameworks.jobs.core import bounds
from evenhand.frameworks.jobs.core.demand import shortlist
from evenhand.frameworks.jobs.core.service.roster import Roster
from evenhand.frameworks.jobs.server import callers
from evenhand.master.core.stored.usage import SAVE_EVERY_SECONDS
from evenhand.model import Constraint, ErrorCode, EvenhandError, RoleChange
from tests.jobs.rig import Rig, cpus, refusal, service
from tests.master.driver import task
from tests.waiting import eventually

FLOODS = {
    bounds.JOBS: lambda _: JobSpec("", "good", role="eng"),
    bounds.SERVICE_INSTANCES: lambda n: service(name=f"s{n}", instances=10, role="eng"),
    bounds.BATCH_INSTANCES: lambda _: JobSpec("", "good", instances=100_000, role="eng"),
    bounds.BYTES: lambda _: JobSpec("", "good", role="eng", env={f"V{n}": "xx" for n in range(500)}),
    bounds.ROLES: lambda n: JobSpec("", "good", role=f"eng/{n}"),
    bounds.LEVELS: lambda n: JobSpec("", "good", role=f"eng/{n}" + "/x" * 30),
}
LOWERED = {bounds.JOBS: 5, bounds.SERVICE_INSTANCES: 30, bounds.BYTES: 200_000, bounds.ROLES: 5, bounds.LEVELS: 100}


def flood(rig, owner, specs):
    for spec in specs:
        rig.node.scheduler.apply(owner, spec)
    rig.settle()


def unfit_sizes(count):
    return [JobSpec(f"big{n}", "exit 1 0", role="eng", resources=cpus(10 + n / 1000)) for n in range(count)]


def patterns(count, each=1, matching="none"):
    rules = [[Constraint.parse(f"id~{matching}|{n}x{m}") for m in range(each)] for n in range(count)]
    return [JobSpec(f"big{n}", "exit 1 0", role="eng", constraints=rules[n]) for n in range(count)]


def fitting(name="work", **settings):
    return JobSpec(name, "exit 1 0", role="eng", constraints=[Constraint.parse(f"id~a.|{name}")], **settings)


@pytest.mark.parametrize("bound", FLOODS)
def test_an_owner_at_a_bound_is_refused_and_it_takes_five_to_refuse_another(bound, monkeypatch):
    monkeypatch.setitem(bounds.MOST_OPEN, bound, LOWERED.get(bound, bounds.MOST_OPEN[bound]))
    rig, numbers, accepted = Rig(), iter(range(1000)), []
    owners = [rig.user(f"user{n}") for n in range(2 * bounds.SHARES)]

    def fill(owner):
        with pytest.raises(EvenhandError) as raised:
            for number in numbers:
                accepted.append(rig.node.scheduler.apply(owner, FLOODS[bound](number))[1])
        assert (raised.value.code, bound in raised.value.message) == (ErrorCode.OVERLOADED, True)
        return raised.value.message

    assert "the most for one owner" in fill(owners[0])
    share = len(accepted)
    rig.settle()
    rig.restart_jobs()
    assert (fill(owners[0]) and len(accepted)) == share > 0
    rig.control("kill", accepted[0].spec.name, owners[0])
    assert (fill(owners[0]) and len(accepted)) == share + 1
    assert "all owners' jobs" in [fill(owner) for owner in owners[1:]][-1]
    assert len(accepted) > bounds.SHARES * share


def test_an_update_is_bounded_too_but_a_store_beyond_the_bounds_opens_and_can_shrink(monkeypatch):
    rig = Rig()
    rig.roll_out(service(instances=20))
    monkeypatch.setitem(bounds.MOST_OPEN, bounds.SERVICE_INSTANCES, 10)
    rig.restart_jobs()
    assert refusal(lambda: rig.apply(service(instances=21))).code is ErrorCode.OVERLOADED
    assert rig.roll_out(service("good new", 15)).summary == "rolled forward, 15 pending"


@pytest.mark.parametrize(("bound", "most"), [(bounds.JOBS, 2), (bounds.INSTANCES, 2), (bounds.BYTES, 25_000)])
def test_a_flood_of_ended_jobs_pushes_out_only_its_owners(bound, most, monkeypatch):
    monkeypatch.setitem(bounds.MOST_ENDED, bound, most)
    rig = Rig(1)
    ann, bob = rig.user("ann"), rig.user("bob")
    for owner in (ann, *[bob] * 20):
        rig.apply(JobSpec("work", "exit 1 0", role="eng", env={"A": "x" * 10_000}), owner)
        rig.ended(f"{owner.name}/work")
    rig.restart_jobs()
    assert list(rig.node.scheduler.catalogue.by_serial) == [1, 20, 21]
    assert {key.split("/")[1] for key in rig.node.records if "/" in key} == {"1", "20", "21"}


def test_beyond_all_owners_bound_whoever_keeps_most_ended_jobs_gives_way(monkeypatch):
    monkeypatch.setitem(bounds.MOST_ENDED, bounds.JOBS, 2)
    rig = Rig()
    owners = [rig.user(f"user{n}") for n in range(10)]
    for owner in (*owners[:9], owners[8], owners[9]):
        rig.apply(JobSpec("work", "good", role="eng"), owner)
        rig.control("kill", "work", owner)
    assert [job.record.owner for job in rig.node.scheduler.catalogue.by_serial.values()] == [
        each.name for each in owners
    ]


def test_waiting_instances_cost_nothing_while_nothing_changes_and_little_when_it_does(monkeypatch):
    rig, looks, busy = Rig(4), [], Roster.busy
    rig.change_role(RoleChange("eng", limit={"cpus": 1000}))
    rig.apply(service(instances=2000, role="eng"))
    monkeypatch.setattr(Roster, "busy", lambda roster: looks.append(roster.busy_count) or busy(roster))
    rig.advance(55)
    assert max(looks) <= 2
    # They are parked together, and not one at a time for as long as their launches would have taken.
    assert rig.run_until(lambda: rig.status().update.state.is_terminal) < 6
    assert rig.status().update.summary == "rolled forward, 1999 pending"

    rig.advance(1)
    looks.clear()
    done, records = rig.node.done.total(), dict(rig.node.records)
    rig.advance(86400)
    assert (looks, rig.node.done.total(), rig.node.records, rig.node.wake_at) == ([], done, records, math.inf)

    rig.change_role(RoleChange("eng", limit={"cpus": 4000}))
    rig.run_until(lambda: rig.serving() == 4)
    assert ([each.index for each in rig.processes()], max(looks), rig.status().pending) == ([0, 1, 2, 3], 4, 1996)


def test_the_demand_of_roles_that_only_wait_is_not_restated_while_others_launch_at_full_rate():
    rig = Rig(50, launch_rate=20)
    flood(rig, rig.user("ann"), [JobSpec("", "good", role=f"eng/{n}", resources=cpus(99)) for n in range(100)])
    rig.advance(1)
    rig.node.done.clear()
    rig.apply(JobSpec("work", "good", instances=40))
    rig.advance(10)
    assert (len(rig.started), rig.node.done["Request"] < 100) == (40, True)


@pytest.mark.parametrize("whose", ["ann", "bob"])
@pytest.mark.parametrize("specs", [unfit_sizes(1100), patterns(40), patterns(3, 16)], ids=["sizes", "patterns", "wide"])
def test_what_fits_nowhere_blocks_nothing_and_then_costs_nothing(specs, whose):
    rig = Rig(1)
    owners = {name: rig.user(name) for name in ("ann", "bob")}
    rig.apply(JobSpec("filler", "exit 20 0"))
    flood(rig, owners["ann"], specs)
    rig.apply(fitting(), owners[whose])
    assert rig.run_until(lambda: rig.processes("work")) == pytest.approx(20, abs=0.1)
    rig.advance(10)
    rig.run_until(lambda: rig.node.wake_at == math.inf, 60)
    rig.run_until(lambda: rig.master.core.next_wake == math.inf, SAVE_EVERY_SECONDS)
    rig.apply(fitting("next"), owners[whose])
    assert rig.run_until(lambda: rig.processes("next")) < 0.5
    notes = [" ".join(rig.status(spec.name).notes) for spec in (specs[0], specs[-1])]
    assert "fitted no agent" in notes[1] and "fitted no agent" not in notes[0]


def test_a_job_in_the_midst_of_such_a_flood_starts_too():
    rig, specs = Rig(1), unfit_sizes(1100)
    flood(rig, rig.user("ann"), [*specs[:500], fitting(), *specs[500:]])
    assert rig.run_until(lambda: rig.processes("work")) < 3


def test_a_size_that_was_left_out_starts_when_an_agent_joins_that_it_fits():
    rig = Rig(1)
    specs = [*unfit_sizes(300), JobSpec("work", "good", role="eng", resources=cpus(5))]
    flood(rig, rig.user("ann"), specs)
    rig.advance(60)
    rig.add_machine(5)
    assert rig.run_until(lambda: rig.processes("work")) < 1


@pytest.mark.parametrize("is_ours", [True, False])
def test_sizes_that_fit_an_agent_but_not_the_limit_block_nothing_either(is_ours):
    rig = Rig(20)
    ann = rig.user("ann")
    rig.change_role(RoleChange("eng", limit={"cpus": 1000}))
    if is_ours:
        rig.apply(JobSpec("filler", "exit 60 0", role="eng"))
    else:
        other = rig.master.framework("other", "eng", demand=1)
        other.accept(other.offers(), task("filler"))
        rig.settle()
        rig.after(60, rig.machines[0].end, rig.started[-1], Exited(exit_code=0))
    flood(rig, ann, unfit_sizes(300))
    rig.apply(JobSpec("work", "good", role="eng"), ann)
    seconds = rig.run_until(lambda: rig.processes("work"))
    assert seconds < (62 if is_ours else shortlist.UNPROMPTED_SWEEP_SECONDS + 10)


def test_patterns_that_all_fit_take_turns_and_all_run():
    rig = Rig()
    for name in ("ann", "bob"):
        flood(rig, rig.user(name), patterns(3, 16, "a0") if name == "ann" else patterns(20, 1, "a0"))
    rig.advance(5)
    rig.add_machine(1)
    jobs = rig.node.scheduler.catalogue.by_serial.values()
    rig.run_until(lambda: all(job.record.outcome is JobState.FINISHED for job in jobs), 60)


def test_a_change_in_one_owners_long_queue_does_not_delay_anothers_request():
    rig = Rig(4)
    ann, bob = rig.user("ann"), rig.user("bob", "lab")
    flood(rig, ann, unfit_sizes(2000))
    for number in range(5):
        rig.apply(JobSpec(f"work{number}", "exit 0.1 0", role="lab"), bob)
        assert rig.processes(f"work{number}")
        rig.advance(0.2)


async def test_a_token_that_floods_waits_and_is_refused_alone(monkeypatch):
    monkeypatch.setattr(callers, "MOST_WAITING_CALLS", 20)
    gate, served, refused, release = callers.Callers(), [], [], asyncio.Event()

    async def call(token, size=0):
        try:
            async with gate.turn(token, size) as turn:
                turn.is_known = not token.startswith("made up")
                served.append(token)
                await release.wait()
        except EvenhandError as error:
            refused.append((token, error.code))

    release.set()
    await asyncio.gather(*map(call, ("ann", "bob", "cy")))
    release.clear()
    floods = [*(call("ann") for _ in range(30)), *(call("cy", 2**20) for _ in range(3))]
    calls = asyncio.gather(*floods, *(call(f"made up {n}") for n in range(110)), call("bob"))
    await eventually(lambda: served.count("bob") == 2)
    assert [sum(token.startswith(whose) for token, _ in refused) for whose in ("ann", "cy", "made", "bob")] == [
        10,
        1,
        10,
        0,
    ]
    assert (served.count("ann"), {code for _, code in refused}) == (9, {ErrorCode.OVERLOADED})
    release.set()
    await calls
    assert len(gate._by_digest) == 3
