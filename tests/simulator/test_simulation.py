"""Small workloads whose figures can be worked out by hand, and random ones that must keep every rule."""

import dataclasses
import math
import random
from collections import Counter

import pytest

from evenhand.master import MasterSettings
from evenhand.model import AgentSpec, Constraint, ReasonKind, Resources, RolePolicy, parse_amounts
from evenhand.model.roles import is_within
from evenhand.simulator.simulation import frameworks
from evenhand.simulator.simulation.figures import compare
from evenhand.simulator.simulation.outcome import Cause, OfferStyle, Policy
from evenhand.simulator.simulation.run import simulate
from evenhand.simulator.simulation.virtual_master import VirtualMaster
from evenhand.simulator.workload import Gang, Task, Workload
from tests.allocator.rig import policy

BOTH_STYLES = pytest.mark.parametrize("style", OfferStyle)


def machine(name="m", resources="cpus:4;mem:4096", **attributes):
    return AgentSpec(name, Resources.parse(resources), attributes=attributes)


def tasks(role="a", shape="cpus:1", copies=1, at=0, lasting=100, where=(), preemptible=False, owner="", limit=0):
    constraints = tuple(map(Constraint.parse, where))
    return Task(role, at, lasting, Resources.parse(shape), copies, constraints, preemptible, owner, limit)


def gang(size, *arguments, per_agent=0, same="", **options):
    return dataclasses.replace(tasks(*arguments, **options), gang=Gang(size, per_agent, same))


def run(*work, machines=None, roles=None, style=OfferStyle.REQUESTS, period=0, **settings):
    workload = Workload(machines or [machine()], work)
    outcome = simulate(workload, Policy("p", roles or {}, style, MasterSettings(**settings)))
    return compare(workload, 0, [outcome], period).runs[0]


def close(value, within=0.2):
    return pytest.approx(value, abs=within)


@BOTH_STYLES
def test_waits_and_utilisation_are_those_of_a_queue(style):
    figures = run(tasks(copies=10), style=style, period=300)
    waits = figures.tally.waits
    assert (waits.p50, waits.p90, waits.max, waits.mean) == (close(100), close(200), close(200), close(80))
    assert figures.utilisation == {"cpus": close(1000 / 1200, 0.001), "mem": 0}
    assert (figures.tally.started, figures.launches, figures.finished_after_seconds) == (10, 10, close(300))
    assert [figures.timeline.waiting_tasks[point] for point in (30, 100, 170)] == [6, 2, 0]
    assert [figures.timeline.utilisation["cpus"][point] for point in (30, 100, 170)] == [1, 1, 0.5]


def test_roles_share_by_weight_and_a_lone_one_is_entitled_to_everything():
    work = [tasks("eng/web", copies=12), tasks("ops", copies=20)]
    figures = run(*work, roles={"eng": policy(weight=3)}, period=800)
    shares, entitlements = figures.timeline.shares, figures.timeline.entitlements
    assert list(figures.roles) == ["eng", "eng/web", "ops"]
    assert [(shares[role][60], entitlements[role][60]) for role in figures.roles] == [(0.75, 0.75)] * 2 + [(0.25, 0.25)]
    assert [(shares[role][160], entitlements[role][160]) for role in figures.roles] == [(0, 0)] * 2 + [(1, 1)]
    assert (figures.roles["eng"].share, figures.roles["eng"].tally.started) == (close(0.375, 0.002), 12)


@BOTH_STYLES
def test_the_waiting_is_divided_between_its_causes(style):
    work = [tasks("capped/x", copies=3), tasks("free", "cpus:1;gpus:1", copies=2)]
    machines = [machine(resources="cpus:4;mem:64;gpus:1"), machine("plain")]
    figures = run(*work, machines=machines, roles={"capped": policy(limit="cpus:1.5")}, style=style)
    limit, full = Cause(ReasonKind.LIMIT, "capped", "cpus"), Cause(ReasonKind.CLUSTER_FULL, "", "gpus")
    assert list(figures.tally.causes.items())[:2] == [(limit, close(0.75, 0.01)), (full, close(0.25, 0.01))]
    assert figures.roles["capped"].tally.causes[limit] == close(1, 0.01)


@pytest.mark.parametrize(("kinds", "within"), [(1, 0.01), (30, 0.01), (120, 0.05)])
@pytest.mark.parametrize("seed", range(3))
def test_one_long_wait_is_divided_between_its_causes_whatever_the_seed(seed, kinds, within):
    hogs = [tasks("a", "cpus:1;gpus:1", lasting=36_000), tasks("b", "cpus:2", lasting=36_000)]
    shapes = [f"{shape};mem:{size + 1}" for shape in ("cpus:1;gpus:1", "cpus:2") for size in range(kinds)]
    work = [*hogs, *(tasks("a", shape, at=1, lasting=0) for shape in shapes)]
    workload = Workload([machine(resources="cpus:4;mem:4096;gpus:2")], work)
    trial = Policy("p", {"a": policy(limit="gpus:1")}, settings=MasterSettings(hold_for_seconds=0))
    causes = compare(workload, seed, [simulate(workload, trial, seed)]).runs[0].tally.causes
    limit, full = Cause(ReasonKind.LIMIT, "a", "gpus"), Cause(ReasonKind.CLUSTER_FULL, "", "cpus")
    assert (causes[limit], causes[full]) == (close(0.5, within), close(0.5, within))


@BOTH_STYLES
def test_tasks_that_could_never_start_are_counted_and_hold_nothing_up(style):
    work = [
        tasks("a", "cpus:5", 2),
        tasks("a", where=["rack=z"], copies=3),
        tasks("capped", "cpus:2", 4),
        tasks("a", "cpus:4", 5),
        tasks("a", "cpus:1;fpga:1", 6),
        tasks("a"),
    ]
    figures = run(*work, roles={"capped": policy(limit="cpus:1"), "idle": policy(guarantee="cpus:1")}, style=style)
    assert figures.tally.never_started == {
        Cause(ReasonKind.FITS_NO_AGENT, "", "cpus"): 2,
        Cause(ReasonKind.CONSTRAINT): 3,
        Cause(ReasonKind.LIMIT, "capped", "cpus"): 4,
        Cause(ReasonKind.GUARANTEE, "idle", "cpus"): 5,
        Cause(ReasonKind.FITS_NO_AGENT, "", "fpga"): 6,
    }
    assert (figures.tally.started, figures.tally.waits.max, figures.roles["capped"].tally.waits) == (1, close(0), None)


def test_without_requests_a_task_cannot_borrow_what_is_guaranteed():
    work, roles = tasks("a", "cpus:4", preemptible=True), {"idle": policy(guarantee="cpus:1")}
    never = [run(work, roles=roles, style=style).tally.never_started for style in OfferStyle]
    assert never == [{}, {Cause(ReasonKind.GUARANTEE, "idle", "cpus"): 1}]


@pytest.mark.parametrize(
    ("sizes", "shape"),
    [
        (["cpus:2"], "cpus:1"),
        (["cpus:2;mem:16"], "cpus:1"),
        (["gpus:2"], "gpus:1"),
        (["cpus:1", "cpus:1;mem:64"], "cpus:1"),
    ],
)
def test_classic_offers_reach_machines_below_the_usual_minimum(sizes, shape):
    machines = [machine(f"m{index}", size) for index, size in enumerate(sizes)]
    tally = run(tasks(shape=shape, copies=2), machines=machines, style=OfferStyle.CLASSIC).tally
    assert (tally.never_started, tally.started) == ({}, 2)
    assert tally.waits.max == close(0)


def test_classic_offers_keep_the_usual_minimum_where_every_machine_meets_it():
    figures = run(tasks(shape="cpus:1;mem:4096"), tasks(at=1), style=OfferStyle.CLASSIC)
    assert figures.tally.waits.max == close(99)


def test_it_soon_gives_up_on_what_is_never_offered(monkeypatch):
    settle, wakes = VirtualMaster.settle, []

    def stalled(master):
        if master.now < 1:
            return settle(master)
        wakes.append(master.now)
        assert len(wakes) < 100
        return master.now + 30

    monkeypatch.setattr(VirtualMaster, "settle", stalled)
    figures = run(tasks(copies=2, at=1), tasks(shape="cpus:2", at=1))
    assert (sum(figures.tally.never_started.values()), figures.tally.started) == (3, 0)
    assert (figures.utilisation, figures.tally.bounded_slowdown) == ({"cpus": 0, "mem": 0}, None)


def test_the_slowdown_counts_a_short_task_as_ten_seconds_and_is_at_least_one():
    work = [tasks("long", "cpus:4"), tasks("short", at=1, lasting=1), tasks("prompt", at=500, lasting=1)]
    figures = run(*work)
    slowdowns = {role: each.tally.bounded_slowdown for role, each in figures.roles.items()}
    assert slowdowns == {"long": close(1, 0.01), "short": close(10, 0.01), "prompt": 1}
    assert figures.tally.bounded_slowdown == close(4, 0.01)


@BOTH_STYLES
def test_a_task_is_stopped_at_its_time_limit_and_counted(style):
    work = [tasks("over", "cpus:4", limit=30), tasks("exact", "cpus:4", at=1, limit=100)]
    figures = run(*work, style=style)
    assert [figures.roles[role].tally.timed_out for role in ("over", "exact")] == [1, 0]
    assert (figures.tally.timed_out, figures.tally.waits.max) == (1, close(29))
    assert figures.finished_after_seconds == close(130)


@BOTH_STYLES
def test_a_roles_default_and_maximum_time_limits_apply(style):
    roles = {"default": RolePolicy(default_time_limit_seconds=10), "most": RolePolicy(max_time_limit_seconds=20)}
    work = [tasks("default"), tasks("default", limit=200), tasks("most"), tasks("most", limit=21)]
    outcome = simulate(Workload([machine()], work), Policy("p", roles, style))
    assert sorted((round(each.ran), each.timed_out) for each in outcome.attempts) == [
        (10, True),
        (20, True),
        (100, False),
    ]
    assert outcome.never_started == {"most": {Cause(ReasonKind.TIME_LIMIT, "most"): 1}}


def test_the_owners_in_a_role_share_it_equally():
    work = [tasks(copies=36, owner="ann"), tasks(copies=2, at=1, owner="bob")]
    outcome = simulate(Workload([machine()], work), Policy("p"))
    assert [each.waited for each in outcome.attempts if each.kind.owner == "bob"] == [close(99)] * 2


@pytest.mark.parametrize(("style", "at_once"), [(OfferStyle.REQUESTS, 4), (OfferStyle.CLASSIC, 3)])
def test_a_member_limit_bounds_each_owner_and_each_roles_tasks_without_one(style, at_once):
    work = [tasks("a/x", copies=2, owner="ann"), tasks("a/x", copies=2, owner="bob")]
    work += [tasks("a/y", copies=2), tasks("a/z", copies=2), tasks("a/z", "cpus:2")]
    roles = {"a": RolePolicy(member_limit=parse_amounts("cpus:1"))}
    outcome = simulate(Workload([machine(resources="cpus:16")], work), Policy("p", roles, style))
    assert sorted(round(each.waited) for each in outcome.attempts).count(0) == at_once
    assert outcome.never_started == {"a/z": {Cause(ReasonKind.MEMBER_LIMIT, "a", "cpus"): 1}}


def test_a_watcher_sees_each_task_that_still_waits_and_changes_nothing():
    class Watcher(list):
        after_seconds = 60

        def still_waits(self, attempt, framework, allocator):
            entry = next(iter(allocator.open_entries(framework.framework_id)))
            assert allocator.explainer(lambda _: ReasonKind.AGENT_AWAY).explain(entry).expected_start
            self.append(attempt.queued_at)

    workload, seen = (
        Workload([machine()], [tasks(shape="cpus:4", at=at, limit=100) for at in (0, 50, 51, 52)]),
        Watcher(),
    )
    watched, alone = (simulate(workload, Policy("p"), watcher=each).attempts for each in (seen, None))
    assert seen == [51, 52] and [each.started_at for each in watched] == [each.started_at for each in alone]


def test_an_evicted_task_starts_again_and_its_waits_add_up():
    work = [tasks("borrower", copies=4, lasting=1000, preemptible=True), tasks("owner", copies=2, at=300)]
    figures = run(*work, roles={"owner": policy(guarantee="cpus:2")})
    borrower, owner = (figures.roles[role].tally for role in ("borrower", "owner"))
    assert (borrower.evictions, borrower.lost_seconds, borrower.started) == (2, close(600, 1), 4)
    assert (borrower.waits.max, owner.waits.max, owner.evictions) == (close(100, 1), close(0, 1), 0)
    assert (figures.launches, figures.finished_after_seconds) == (8, close(1400, 1))


def test_an_evicted_task_keeps_its_earlier_wait_and_its_place():
    early, late = (tasks("borrower", "cpus:4", at=at, lasting=1000, preemptible=True) for at in (1, 2))
    work = [tasks("owner", "cpus:4", lasting=50), early, late, tasks("owner", "cpus:4", at=300)]
    outcome = simulate(Workload([machine()], work), Policy("p", {"owner": policy(guarantee="cpus:4")}))
    waits = {each.number: each.waited for each in outcome.attempts if not each.evicted}
    assert (waits[1], waits[2]) == (close(49 + 100, 1), close(1398, 1))


def test_the_masters_holds_decide_when_a_large_task_starts():
    small = [tasks("small", at=25 * index) for index in range(200)]
    large = tasks("large", "cpus:4", at=110)
    assert run(*small, large).roles["large"].tally.waits.max < 150
    assert run(*small, large, hold_for_seconds=0).roles["large"].tally.waits.max > 4900


def test_a_hold_explains_only_the_head_of_a_long_queue():
    figures = run(tasks("old", "cpus:3", lasting=900), tasks("large", "cpus:4", 50, at=1, lasting=1))
    assert figures.tally.causes.get(Cause(ReasonKind.HOLDING), 0) < 0.1
    alone = run(tasks("old", "cpus:3", lasting=900), tasks("large", "cpus:4", at=1))
    assert alone.tally.causes[Cause(ReasonKind.HOLDING)] > 0.9


@pytest.mark.parametrize(
    ("waiting", "roles", "stranded"),
    [
        (tasks("b", "cpus:2;gpus:1", 2, at=1), {}, 2),
        (tasks("b", "cpus:2;gpus:1", 9, at=1), {}, 3),
        (tasks("b", "cpus:2", 9, at=1), {}, 0),
        (tasks("b", "cpus:2;gpus:1", 2, at=1, where=["id=other"]), {}, 0),
        (tasks("a", "cpus:1;gpus:1", 2, at=1), {"a": policy(limit="gpus:2")}, 0),
        (tasks("a", "cpus:2;gpus:1", 2, at=1), {"a": policy(limit="gpus:2")}, 0),
        (tasks("b", "cpus:1;gpus:4", 1, at=1), {}, 0),
    ],
)
def test_gpus_are_stranded_only_if_a_task_waits_for_what_is_missing_beside_them(waiting, roles, stranded):
    machines = [machine(resources="cpus:4;gpus:4"), machine("other", "cpus:3;gpus:1")]
    hogs = [tasks("a", "cpus:3;gpus:1", where=[f"id={name}"]) for name in ("m", "other")]
    figures = run(*hogs, waiting, machines=machines, roles=roles, period=100)
    assert figures.timeline.waiting_tasks[100] == waiting.copies
    assert figures.timeline.stranded_gpus[100] == stranded


@pytest.mark.parametrize(
    ("limits", "stranded"),
    [
        ({}, 8),
        ({"b/x": "gpus:1"}, 5),
        ({"b/x": "gpus:1", "b/y": "gpus:2;fpga:1"}, 3),
        ({"b": "gpus:4"}, 3),
        ({"b": "mem:200"}, 2),
        ({"b": "gpus:7", "b/x": "gpus:1"}, 5),
    ],
)
def test_no_more_gpus_are_stranded_than_the_limits_leave_for_all_that_wait(limits, stranded):
    waiting = [tasks(role, "cpus:1;mem:100;gpus:1", 4, at=1) for role in ("b/x", "b/y")]
    roles = {role: policy(limit=limit) for role, limit in limits.items()}
    machines = [machine(resources="cpus:4;mem:4096;gpus:10")]
    figures = run(tasks("b/z", "cpus:4;gpus:1"), *waiting, machines=machines, roles=roles, period=100)
    assert figures.timeline.stranded_gpus[100] == stranded


@BOTH_STYLES
def test_a_part_fits_on_one_device_and_what_is_left_on_several_is_stranded(style):
    machines = [machine(resources="cpus:4;mem:4096;gpus:2")]
    figures = run(tasks(shape="cpus:1;gpus:0.6", copies=3), machines=machines, style=style, period=200)
    timeline = figures.timeline
    assert figures.tally.waits.max == close(100)
    assert [timeline.utilisation["gpus"][point] for point in (50, 150)] == pytest.approx([0.6, 0.3])
    assert [timeline.stranded_gpus[point] for point in (50, 150)] == pytest.approx([0.6, 0])
    assert next(iter(figures.tally.causes)).kind in (ReasonKind.CLUSTER_FULL, ReasonKind.FRAGMENTED)


def test_classic_offers_cost_an_offer_for_each_machine_and_requests_one_for_each_task():
    machines, work = [machine(f"m{index}") for index in range(20)], [tasks(at=200 * index) for index in range(5)]
    assert [run(*work, machines=machines, style=style).offers for style in OfferStyle] == [5, 100]


@pytest.mark.parametrize("bound", ["_MAX_ENTRIES_PER_OWNER", "MAX_ENTRIES"])
def test_kinds_beyond_one_requests_entries_get_their_turn(monkeypatch, bound):
    monkeypatch.setattr(frameworks, "_MAX_ENTRIES_PER_OWNER", 4)
    monkeypatch.setattr(frameworks, bound, 3)
    figures = run(*(tasks(shape=f"cpus:1;mem:{size}", owner=f"o{size % 2}") for size in range(1, 9)))
    assert (figures.tally.started, figures.tally.waits.max) == (8, close(100))


def test_one_owners_many_kinds_do_not_keep_anothers_out_of_the_request(monkeypatch):
    monkeypatch.setattr(frameworks, "_MAX_ENTRIES_PER_OWNER", 3)
    backlog = [tasks(shape=f"cpus:3;mem:{size}", owner="ann") for size in range(1, 9)]
    outcome = simulate(Workload([machine()], [*backlog, tasks(at=1, owner="not a\nname")]), Policy("p"))
    assert outcome.attempts[-1].waited == close(0)


def test_the_period_ends_when_the_last_task_has_started_and_most_have_ended():
    def period(*work):
        workload = Workload([machine(resources="cpus:100")], work)
        return compare(workload, 0, [simulate(workload, Policy("p"))]).period_seconds

    assert period(tasks(copies=19), tasks(lasting=10**6)) == close(100)
    assert period(tasks(copies=19), tasks(at=5000)) == close(5000)
    assert period(tasks(lasting=0)) == 1


def test_progress_counts_the_tasks_that_have_started():
    told = []
    simulate(Workload([machine()], [tasks(copies=1000)]), Policy("p"), progress=lambda *counts: told.append(counts))
    assert told == sorted(told) and told[0] == (0, 1000) and told[-1][0] > 500


THREE = [machine(f"m{number}", "cpus:4;mem:4096;gpus:4", rack=rack) for number, rack in enumerate("xxy")]


def test_rival_gangs_run_one_after_the_other_and_each_counts_as_one_task():
    figures = run(gang(3, "a", "cpus:4"), gang(3, "b", "cpus:4"), machines=THREE, period=200)
    assert (figures.tally.started, figures.tally.waits.mean, figures.tally.waits.max) == (2, close(50), close(100))
    assert figures.tally.bounded_slowdown == close(1.5, 0.01)
    assert figures.utilisation["cpus"] == close(1, 0.001) and figures.timeline.utilisation["cpus"][150] == 1
    assert figures.roles["a"].share == close(0.5, 0.001) and figures.timeline.waiting_tasks[50] == 1


def test_with_classic_offers_the_members_of_a_gang_start_independently():
    figures = run(gang(3, "a", "cpus:4"), machines=THREE[:2], style=OfferStyle.CLASSIC)
    assert (figures.tally.started, figures.tally.waits.max) == (3, close(100))


@pytest.mark.parametrize("work", [gang(4, "a", "cpus:4"), gang(4, per_agent=1), gang(3, "a", "cpus:4", same="rack")])
def test_a_gang_that_can_never_fit_holds_nothing_up(work):
    figures = run(work, tasks("a", at=1), machines=THREE)
    assert [(cause.kind, count) for cause, count in figures.tally.never_started.items()] == [
        (ReasonKind.GANG_TOO_LARGE, 1)
    ]
    assert figures.tally.waits.max == close(0)


def test_a_gang_is_stopped_once_at_its_time_limit():
    figures = run(gang(3, "a", "cpus:4", limit=40), gang(3, "a", "cpus:4", at=1), machines=THREE)
    assert (figures.tally.timed_out, figures.tally.evictions, figures.finished_after_seconds) == (1, 0, close(140))


def test_an_evicted_gang_starts_again_whole():
    work = gang(3, "a", "cpus:4", lasting=5000, preemptible=True), tasks("b", "cpus:4", at=1000)
    figures = run(*work, machines=THREE, roles={"b": policy(guarantee="cpus:4")})
    assert (figures.tally.started, figures.tally.evictions, figures.launches) == (2, 1, 3)
    assert figures.finished_after_seconds == close(6100 + figures.roles["b"].tally.waits.max, 1)


def test_gpus_are_stranded_when_a_gang_has_enough_but_too_few_places():
    scattered = gang(3, "a", "cpus:1;gpus:1", per_agent=1)
    figures = run(scattered, gang(4, "b", "cpus:1;gpus:2", at=1), machines=THREE, period=200)
    assert [figures.timeline.stranded_gpus[point] for point in (50, 150)] == [8, 0]


def random_workload(rng):
    sizes = ["cpus:4;mem:4096", "cpus:8;mem:8192;gpus:2", "cpus:2;cpus(a):2;mem:8192;gpus:1"]
    machines = [machine(f"m{index}", rng.choice(sizes), rack=rng.choice("xy")) for index in range(4)]
    work = [
        tasks(
            rng.choice(["a/x", "a/y", "b", "*"]),
            f"cpus:{rng.choice([0.5, 1, 4])};mem:{rng.choice([64, 2048])};gpus:{rng.choice([0, 0, 0, 0.3, 0.6, 1])}",
            rng.randint(1, 3),
            at=rng.randrange(0, 1000, 50),
            lasting=rng.choice([0, 30, 200, 900]),
            where=rng.choice([(), (), ["rack=x"]]),
            preemptible=rng.random() < 0.3,
        )
        for _ in range(40)
    ]
    for index in rng.sample(range(len(work)), 10):
        shape = Gang(rng.randint(1, 4), rng.choice([0, 0, 1]), rng.choice(["", "", "rack"]))
        work[index] = dataclasses.replace(work[index], gang=shape)
    return Workload(machines, sorted(work, key=lambda task: task.arrival))


ROLES = {"a": policy(weight=2), "b": policy(guarantee="cpus:2", limit="cpus:6;gpus:1")}


@BOTH_STYLES
@pytest.mark.parametrize("seed", range(8))
def test_every_task_runs_once_in_full_and_nothing_is_overbooked(seed, style):
    workload = random_workload(random.Random(seed))
    outcome = simulate(workload, Policy("p", ROLES, style), seed)
    machines, complete = {each.id: each for each in workload.machines}, Counter()
    for attempt in outcome.attempts:
        now, specs, kind = attempt.started_at, [machines[each] for each in attempt.machines], attempt.kind
        assert attempt.queued_at < now < math.inf and len(specs) == kind.members
        assert all(rule.allows(spec.attributes[rule.key]) for rule in kind.constraints for spec in specs)
        if kind.gang:
            assert max(Counter(attempt.machines).values()) <= (kind.gang.per_agent or kind.members)
            assert len({spec.attributes.get(kind.gang.same) for spec in specs}) == 1
        assert kind.preemptible if attempt.evicted else attempt.ended_at == now + attempt.duration
        complete[attempt.number] += not attempt.evicted
        running = [each for each in outcome.attempts if each.started_at <= now < each.ended_at]
        members = [(each.kind, place) for each in running for place in each.machines]
        for spec in specs:
            beside = sum((each.shape for each, place in members if place == spec.id), Resources())
            assert spec.resources.flattened().contains(beside)
        of_b = sum((each.shape for each, _ in members if is_within(each.role, "b")), Resources())
        assert Resources.of(cpus=6, gpus=1, mem=1e6).contains(of_b)
    never = sum(counts.total() for counts in outcome.never_started.values())
    expected = sum(task.launches if style is OfferStyle.CLASSIC else task.copies for task in workload.tasks)
    assert set(complete.values()) == {1} and len(complete) + never == expected


def test_the_same_seed_gives_the_same_run_and_another_gives_another():
    workload = random_workload(random.Random(0))

    def figures(seed):
        return compare(workload, 0, [simulate(workload, Policy("p", ROLES), seed)]).runs

    assert figures(1) == figures(1) != figures(2)
