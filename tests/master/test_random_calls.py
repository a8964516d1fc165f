"""Any sequence of calls, reports and delays leaves the master's books straight."""

import contextlib
import gc
import types
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from evenhand.allocator.budget import finished
from evenhand.master.core.state import AgentRecord, FrameworkRecord
from evenhand.master.core.stored.usage import SAVE_EVERY_SECONDS
from evenhand.model import AgentState, EvenhandError, FrameworkSpec, Resources, RoleChange, TaskUpdate, calls
from evenhand.model.agent_messages import Forget, Leave
from tests.master.driver import ADMIN, Driver, Framework, Peer, task

ROLES = st.sampled_from(["a", "a/x", "b"])
PICK = st.integers(0, 7)
TASK_IDS = st.sampled_from([f"t{number}" for number in range(12)])
SECONDS = st.sampled_from([None, 0, 1, 60])


def records_kept_by(core):
    seen, unvisited = {}, [core]
    while unvisited:
        each = unvisited.pop()
        if id(each) not in seen and not isinstance(each, type | types.FunctionType | types.ModuleType | Peer):
            seen[id(each)] = each
            unvisited += gc.get_referents(each)
    return [each.key for each in seen.values() if isinstance(each, AgentRecord | FrameworkRecord)]


class RandomCalls(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.driver = Driver()
        self.agents = [self.driver.agent(f"a{n}", "cpus:3;mem:1024;cpus(a):1;ports:[1-9]") for n in range(2)]
        self.frameworks = [self.driver.framework("first", "a/x"), self.driver.framework("second", "b", demand=3)]
        # Few runs get as far as a launch by themselves, and a replacement needs one.
        first, *others = self.frameworks[0].offers()
        self.frameworks[0].accept([first], task("t0", ports=1, keep_room_seconds=30), task("t1"), seconds=0)
        self.offers = [(0, offer) for offer in others]
        self.last_sequence = {}

    def call(self, who, call):
        framework = self.frameworks[who % len(self.frameworks)]
        if not framework.link.closed:
            framework.try_call(call)

    @rule(role=ROLES, who=PICK, returning=st.booleans())
    def subscribe(self, role, who, returning):
        framework, who = Framework(self.driver), who % len(self.frameworks)
        reply = framework.try_call(calls.Subscribe(FrameworkSpec("f", [role]), self.frameworks[who].id * returning))
        if reply.error is None:
            framework.id = reply.framework_id
            self.frameworks.append(framework)

    @precondition(lambda self: self.offers)
    @rule(which=PICK, ids=st.lists(TASK_IDS, max_size=3), ports=st.integers(0, 4), seconds=SECONDS)
    def accept(self, which, ids, ports, seconds):
        who, offer = self.offers[-1 - which % len(self.offers)]
        self.call(
            who, calls.Accept([offer.id], [task(each, ports=ports, keep_room_seconds=30) for each in ids], seconds)
        )

    @precondition(lambda self: self.driver.core.cluster.tasks)
    @rule(which=PICK, task_id=TASK_IDS, cpus=st.sampled_from([0.5, 1, 2]), ports=st.integers(0, 4), keep=st.booleans())
    def replace(self, which, task_id, cpus, ports, keep):
        tasks = list(self.driver.core.cluster.tasks.values())
        old = tasks[-1 - which % len(tasks)]
        size, launch_id = Resources.of(cpus=cpus, mem=128), old.launch.launch_id
        new = task(task_id, size, ports=ports, keep_room_seconds=30 * keep, replaces=launch_id)
        offer_ids = [offer.id for offer in old.framework.offers.values() if offer.agent is old.agent]
        if link := old.framework.link:
            link.peer.try_call(calls.Accept(offer_ids, [new]))

    @rule(who=PICK, seconds=SECONDS)
    def decline(self, who, seconds):
        self.call(who, calls.Decline([offer.id for _, offer in self.offers[-4:]], seconds))

    @rule(who=PICK, count=st.integers(0, 5))
    def request(self, who, count):
        framework = self.frameworks[who % len(self.frameworks)]
        if not framework.link.closed:
            framework.request(count)

    @rule(
        who=PICK,
        call=st.one_of(
            st.sampled_from([calls.Suppress(), calls.Revive(), calls.Reconcile(), calls.Teardown()]),
            st.builds(calls.Kill, TASK_IDS, st.none()),
            ROLES.map(lambda role: calls.UpdateFramework(FrameworkSpec("g", [role]))),
        ),
    )
    def other_call(self, who, call):
        self.call(who, call)

    @rule(who=PICK)
    def acknowledge(self, who):
        self.call(who, calls.Acknowledge(list(self.last_sequence.items())))

    @rule(who=PICK)
    def lose_framework(self, who):
        self.frameworks[who % len(self.frameworks)].disconnect()

    @rule(which=PICK, state=st.sampled_from(["RUNNING", "KILLING", "FINISHED", "KILLED"]))
    def report(self, which, state):
        agent = self.agents[which % 2]
        agent.receive_launches()
        if agent.tasks:
            agent.update(list(agent.tasks)[which % len(agent.tasks)], state, time=self.driver.now)

    @rule(which=PICK, action=st.sampled_from(["disconnect", "rejoin", "restart", "leave"]))
    def trouble_agent(self, which, action):
        agent = self.agents[which % 2]
        if action == "disconnect":
            agent.disconnect()
        elif action == "rejoin":
            agent.register(rejoining=True)
        else:
            agent.tasks.clear(), agent.inbox.clear()
            self.driver.core.report(agent.link, Leave()) if action == "leave" else agent.register()

    @rule(which=PICK, action=st.sampled_from(["drain", "activate", "remove", "limit", "guarantee"]), role=ROLES)
    def operate(self, which, action, role):
        operations, agent_id = self.driver.operations, f"a{which % 2}"
        with contextlib.suppress(EvenhandError):
            if action == "drain":
                operations.drain_agent(agent_id, 3)
            elif action == "activate":
                operations.activate_agent(agent_id)
            elif action == "remove":
                operations.remove_agent(agent_id, force=True)
            else:
                changes = [RoleChange(role, **{action: {"cpus": 1000 * which}})]
                preview = finished(self.driver.core.operations.preview_roles(changes, force=True))
                assert operations.update_roles(changes, force=True)[1] == len(preview.rescinded)

    @rule()
    def restart_master(self):
        self.driver.restart()
        for peer in [*self.agents, *self.frameworks]:
            peer.link = type(peer.link)(peer.link.holder, peer, closed=True)

    @rule(seconds=st.sampled_from([0.06, 1, 2.5, 31, 61]))
    def wait(self, seconds):
        self.driver.advance(seconds)

    @invariant()
    def read_the_streams(self):
        for who, framework in enumerate(self.frameworks):
            self.offers += [(who, offer) for offer in framework.offers()]
            for update in framework.take(TaskUpdate):
                if update.sequence:
                    self.last_sequence[update.launch_id] = max(
                        update.sequence, self.last_sequence.get(update.launch_id, 0)
                    )
        for agent in self.agents:
            for order in agent.take(Forget):
                agent.tasks.pop(order.launch_id, None)

    @invariant()
    def the_books_agree(self):
        views = self.driver.views
        tasks = [each for each in views.tasks(ADMIN, "", "", "", include_ended=False) if each]
        offers = [each.offer for each in views.offers()]
        for agent in views.agents():
            if agent.state is AgentState.UNREACHABLE:
                assert agent.used == agent.offered == {}
                assert {each.update.state.name for each in tasks if each.update.agent_id == agent.spec.id} <= {
                    "UNREACHABLE"
                }
                continue
            used = [each.flattened() for each in self.sizes_booked_on(agent.spec.id)]
            offered = [each.resources for each in offers if each.agent_id == agent.spec.id]
            assert dict(sum(used, Resources()).scalars) == agent.used
            assert dict(sum(offered, Resources()).scalars) == agent.offered
            assert agent.spec.resources.flattened().contains(sum(used + offered, Resources()))
            assert max(Counter(port for each in used + offered for port in each.ports).values(), default=1) == 1
            assert not offered or (agent.connected and agent.drain_deadline is None)
        assert views.cluster("").tasks == len(tasks)

    def sizes_booked_on(self, agent_id):
        """What each chain of replacements needs, and what is kept for ended tasks."""
        agent, sizes = self.driver.core.cluster.agents[agent_id], {}
        kept = [group.kept_for for group in self.driver.core.allocations.groups_on(agent) if group.kept_for]
        assert all(each.unacknowledged and each.latest.state.name == "FINISHED" for each in kept)
        for launch in (each.launch for each in agent.live_tasks + kept):
            shared = sizes.get(launch.group_id, Resources())
            sizes[launch.group_id] = shared + (launch.resources - shared)
        return sizes.values()

    @invariant()
    def everything_can_be_explained(self):
        cluster = self.driver.core.cluster
        names = ["", *cluster.agents, *(each.id for each in cluster.frameworks.values() if not each.removed)]
        for answer in (answer for name in names for answer in self.driver.core.explain(ADMIN, name)):
            for waiting in answer.waiting:
                assert waiting.reasons and all(reason.message for reason in waiting.reasons)
                assert waiting.agents_with_room + sum(waiting.ruled_out.values()) == waiting.agents

    def teardown(self):
        for framework in self.frameworks:
            framework.disconnect()
        for agent in list(self.driver.core.cluster.agents):
            self.driver.operations.remove_agent(agent, force=True)
        self.driver.operations.update_roles([], replace_all=True)
        # Time stands still for a master that nobody reaches.
        self.driver.framework(demand=0).call(calls.Teardown())
        self.driver.advance(SAVE_EVERY_SECONDS)
        cluster = self.driver.core.cluster
        assert (cluster.frameworks, cluster.tasks, list(cluster.allocator.roles())) == ({}, {}, [])
        assert self.driver.core.next_wake == float("inf")
        assert records_kept_by(self.driver.core) == []


TestRandomCalls = RandomCalls.TestCase
TestRandomCalls.settings = settings(stateful_step_count=60)
