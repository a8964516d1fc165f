"""An operator who makes one change at a time, and remembers what was acknowledged."""

import dataclasses

from evenhand.master.core.stored import StoredToken
from evenhand.model import EvenhandError, Principal, RoleChange, ShardMode, ShardSpec, TokenKind
from tests.master.driver import ADMIN
from tests.simulation.checks import disabled_on

ROLES = ("eng", "eng/a", "ops")
SHARDS = ("shards", "")
_LARGEST_TASK = {"cpus": 2000}
_LARGEST_GANG = {"cpus": 4000}
_MEMBERS = {
    "east": [{"roles": ["eng"]}, {"roles": ["eng", "lab"]}, {"roles": ["ops", "lab"]}],
    "west": [{"roles": ["eng/a"]}, {"frameworks": ["other", "spare"]}, {"frameworks": ["classic"]}],
}


class OperatorNode:
    def __init__(self, world, masters, checks, agent_ids):
        self._world, self._masters, self._checks = world, masters, checks
        self._agent_ids = agent_ids
        self.is_busy = False

    def act(self):
        rng = self._world.rng
        policies = [
            self._limit,
            self._limit,
            self._guarantee,
            self._member_limit,
            self.change_shards,
            self.change_shards,
        ]
        gpus = [self._switch_gpu] * 3 if self._checks.agents[self._agent_ids[0]].spec.gpus else []
        action = rng.choice([*policies, *gpus, self._token, self._drain, self._kill, self._remove])
        if not self.is_busy and (master := self._masters.pick()):
            action(rng, master)

    def undo_next_obstacle(self, *, for_gangs):
        """Whether there was one, among drains, GPUs, quotas and shards, that could keep work from finishing."""
        master, largest = self._masters.leader, _LARGEST_GANG if for_gangs else _LARGEST_TASK
        if self.is_busy or master is None:
            return True
        for agent in master.core.cluster.agents.values():
            if agent.drain_deadline is not None:
                self._set_drain(master, agent.spec.id, None)
                return True
            for gpu_id in disabled_on(agent):
                self._set_gpu(master, agent.spec.id, gpu_id, is_disabled=False)
                return True
        for role, policy in master.core.cluster.allocator.policies.items():
            if policy.guarantee:
                self._set_role(master, role, "guarantee", {})
                return True
            for setting in ("limit", "member_limit"):
                if (bound := getattr(policy, setting)) and bound["cpus"] < largest["cpus"]:
                    self._set_role(master, role, setting, largest)
                    return True
        specs = master.core.cluster.shards.specs
        if (harmless := [] if for_gangs else list(map(_with_an_agent_for_everyone, specs))) != specs:
            self._set_shards(master, harmless)
            return True
        return False

    def change_shards(self, rng, master):
        specs = [
            ShardSpec(
                name,
                **rng.choice(_MEMBERS[name]),
                utilization=rng.choice([(0, 1), (0, 0.5), (0.5, 1)]),
                min_agents=rng.choice([0, 1, 1, 2]),
                max_agents=rng.choice([2, 2, None]),
                mode=rng.choice(list(ShardMode)),
            )
            for name in rng.sample(list(_MEMBERS), rng.choice([0, 1, 1, 2, 2]))
        ]
        self._set_shards(master, specs)

    def _set_shards(self, master, specs):
        self._ask(master, lambda core: core.operations.set_shards(specs), SHARDS, specs)

    def _limit(self, rng, master):
        self._set_role(master, rng.choice(ROLES), "limit", {"cpus": 1000 * rng.randint(1, 4)})

    def _member_limit(self, rng, master):
        self._set_role(
            master, rng.choice(["team", "team/a", "eng"]), "member_limit", {"cpus": 1000 * rng.randint(1, 3)}
        )

    def _guarantee(self, rng, master):
        self._set_role(master, rng.choice(ROLES), "guarantee", rng.choice([{}, {"cpus": 1000}, {"cpus": 2000}]))

    def _set_role(self, master, role, setting, amounts):
        change = RoleChange(role, **{setting: amounts})
        self._ask(master, lambda core: core.operations.update_roles([change], force=True), (setting, role), amounts)

    def _token(self, rng, master):
        if rng.random() < 0.5:
            self._ask(master, lambda core: core.tokens.revoke("guest"), ("token", "guest"), False)
        else:
            token = StoredToken(Principal("guest", TokenKind.READ_ONLY), "digest", 0)
            self._ask(master, lambda core: core.tokens.create(token, replace=True), ("token", "guest"), True)

    def _drain(self, rng, master):
        self._set_drain(master, rng.choice(self._agent_ids[1:]), rng.choice([None, 3]))

    def _set_drain(self, master, agent_id, seconds):
        def begin(core):
            operations = core.operations
            return operations.activate_agent(agent_id) if seconds is None else operations.drain_agent(agent_id, seconds)

        self._checks.may_kill_on(agent_id)
        # Only the last agent is ever removed, which takes its drain with it.
        fact = None if agent_id == self._agent_ids[-1] else ("drain", agent_id)
        self._ask(master, begin, fact, seconds is not None)

    def _switch_gpu(self, rng, master):
        self._set_gpu(master, rng.choice(self._agent_ids), rng.choice("01"), is_disabled=rng.random() < 0.6)

    def _set_gpu(self, master, agent_id, gpu_id, *, is_disabled):
        def begin(core):
            return (core.operations.disable_gpus if is_disabled else core.operations.enable_gpus)(agent_id, [gpu_id])

        self._ask(master, begin, None if agent_id == self._agent_ids[-1] else ("gpu", (agent_id, gpu_id)), is_disabled)

    def _kill(self, rng, master):
        if tasks := list(master.core.cluster.tasks.values()):
            launch = rng.choice(tasks).launch
            self._checks.may_kill(launch.task.id)
            self._ask(master, lambda core: core.operations.kill_task(ADMIN, launch.launch_id, None))

    def _remove(self, rng, master):
        self._checks.may_lose(self._agent_ids[-1])
        self._ask(master, lambda core: core.operations.remove_agent(self._agent_ids[-1], force=True))

    def _ask(self, master, begin, fact=None, value=None):
        def finish(outcome):
            master.on_death.remove(give_up)
            self.is_busy = False
            failed = isinstance(outcome, EvenhandError)
            self._world.note("refused change" if failed else "acknowledged change", fact, value, outcome)
            # A deposed master also confirms a change that, by its stale state, needs no write.
            if failed or master is self._masters.leader:
                self._checks.change_ended(fact, made=not failed)
            else:
                self._checks.change_in_doubt()

        def give_up():
            self.is_busy = False
            self._checks.change_in_doubt()

        def start():
            try:
                change = begin(master.core)
            except EvenhandError as error:
                finish(error)
            else:
                master.core.journal.run(change, finish)

        self.is_busy = True
        self._checks.change_begun(fact, value)
        master.on_death.append(give_up)
        master.do(start)


def _with_an_agent_for_everyone(spec):
    """There are at least three agents, so two hard shards leave one to the shared pool."""
    return dataclasses.replace(spec, min_agents=1, max_agents=1 if spec.mode is ShardMode.HARD else spec.max_agents)
