"""Gangs beside other work on changing clusters: they never run in part, never deadlock and never starve."""

import contextlib
import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from evenhand.allocator.budget import finished
from evenhand.model import EvenhandError
from tests.allocator.busy_cluster import DAY, HOUR, BusyCluster
from tests.allocator.depth import DEEP, TIME_LIMIT
from tests.allocator.rig import policy

ROLES = st.sampled_from(["a", "b", "lab/x", "lab/y"])
MACHINES = st.tuples(st.sampled_from([2, 4, 8]), st.sampled_from("xy"))
HOURS = st.sampled_from([2, 5, 30])


class Cluster(BusyCluster):
    """It checks each gang's offer, and like the master it stops the rest of a gang that has lost a task."""

    def __init__(self):
        super().__init__()
        self.racks, self.gang_of = {}, {}

    def _answer(self, offer):
        before = len(self.starts)
        super()._answer(offer)
        tasks = [task for _, task in self.starts[before:]]
        if tasks and (demand := self.tasks[tasks[0]].demand).gang:
            on_agents = Counter(task.agent_id for task in tasks)
            assert len(tasks) == demand.count and max(on_agents.values()) <= (demand.per_agent or demand.count)
            assert not demand.same or len({self.racks[each] for each in on_agents}) == 1
            self.gang_of |= dict.fromkeys(tasks, tasks)

    def take_in(self, notices):
        super().take_in(notices)
        for task in self.evicting:
            assert self.evicting.issuperset(self.tasks.keys() & self.gang_of.get(task, ()))

    def lose(self, agent_id):
        for task in [each for each in self.tasks if each.agent_id == agent_id]:
            for each in self.gang_of.get(task, [task]):
                self.end(each)
        self.remove_agent(agent_id)
        del self.racks[agent_id]


class Gangs(RuleBasedStateMachine):
    @initialize(machines=st.lists(MACHINES, min_size=2, max_size=6))
    def start(self, machines):
        self.cluster, self.names, self.submitted = Cluster(), itertools.count(), []
        for machine in machines:
            self.add_agent(machine)

    @rule(machine=MACHINES)
    def add_agent(self, machine):
        (cpus, rack), name = machine, f"n{next(self.names)}"
        self.cluster.agent(name, f"cpus:{cpus};ports:[1-9]", rack=rack)
        self.cluster.racks[name] = rack

    @precondition(lambda self: len(self.cluster.racks) > 1)
    @rule(index=st.integers(0, 9))
    def lose_agent(self, index):
        self.cluster.lose(list(self.cluster.racks)[index % len(self.cluster.racks)])

    @rule(
        role=st.sampled_from(["a", "lab", "lab/x", "idle"]),
        bound=st.sampled_from(["limit", "member_limit", "guarantee"]),
    )
    def bound_role(self, role, bound):
        changes = {role: policy(**{bound: "cpus:4" if bound == "guarantee" else "cpus:8"})}
        with contextlib.suppress(EvenhandError):
            finished(self.cluster.preview_policies(changes, self.cluster.now, force=True))
            self.cluster.set_policies(changes, force=True)

    @rule(role=ROLES, cpus=st.integers(1, 2), hours=HOURS, timed=st.booleans(), preemptible=st.booleans())
    def sweep(self, role, cpus, hours, timed, preemptible):
        times = {"seconds": hours * HOUR + next(self.names), "limit": timed * 2 * hours * HOUR}
        self.cluster.want(role, f"cpus:{cpus}", owner="sweeper", preemptible=preemptible, **times)

    @rule(
        role=ROLES,
        cpus=st.sampled_from([1, 2, 4]),
        count=st.integers(1, 6),
        hours=HOURS,
        options=st.fixed_dictionaries(
            {},
            optional={
                "per_agent": st.integers(1, 2),
                "same": st.just("rack"),
                "preemptible": st.just(True),
                "ports": st.just(1),
                "limit": st.just(2 * DAY),
            },
        ),
    )
    def submit_gang(self, role, cpus, count, hours, options):
        work = self.cluster.submit(role, f"cpus:{cpus}", count, gang=True, seconds=hours * HOUR, **options)
        self.submitted.append(work)

    @rule(seconds=st.sampled_from([1, 100, HOUR, 7 * HOUR, 2 * DAY]))
    def wait(self, seconds):
        self.cluster.advance(seconds)

    @invariant()
    def the_books_hold_and_no_gang_sits_on_room_outside_a_hold(self):
        self.cluster.settle()
        for agent in self.cluster._ledger.pool.by_id.values():
            parts = [*(task.bundle for task in agent.tasks), *(slot.kept[agent] for slot in agent.kept_for)]
            whole = sum(parts, agent.free)
            assert whole.contains(agent.total) and agent.total.contains(whole)
        for name in {work.framework for work in self.submitted}:
            assert "READY" not in self.cluster.reasons(name)

    def can_fit(self, work):
        demand, cluster, places = work.demand, self.cluster, Counter()
        cpus, agents = demand.shape.scalars["cpus"], cluster._ledger.pool.by_id
        for name, rack in cluster.racks.items():
            places[demand.same and rack] += min(
                agents[name].spec.resources.scalars["cpus"] // cpus, demand.per_agent or 9
            )
        # Others' guarantees are out of its reach, unless it is preemptible and they have no work.
        busy = {name for each in cluster.work.values() for name in (each.role, each.role.partition("/")[0])}
        others = [name for name in cluster.policies if name != work.role and (name in busy or not demand.preemptible)]
        most = cluster.total["cpus"] - sum(cluster.policy(name).guarantee.get("cpus", 0) for name in others)
        for name in (work.role, work.role.partition("/")[0]):
            most = min(
                most,
                *(each.get("cpus", most) for each in (cluster.policy(name).limit, cluster.policy(name).member_limit)),
            )
        return max(places.values()) >= demand.count and cpus * demand.count <= most

    def teardown(self):
        """An owner who has had more than its share starts one overdue gang a week."""
        if due := [work for work in getattr(self, "submitted", ()) if self.can_fit(work)]:
            self.cluster.advance(14 * DAY * len(due), until=lambda: all(work.started for work in due))
            assert [work.demand for work in due if not work.started] == []


TestGangs = Gangs.TestCase
TestGangs.settings = settings(max_examples=1000 if DEEP else 40, stateful_step_count=12)
pytestmark = TIME_LIMIT
