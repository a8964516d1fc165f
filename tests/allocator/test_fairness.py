"""The fairness properties of docs/reference/allocation.md, each under the conditions in its docstring."""

from collections import Counter
from fractions import Fraction
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from evenhand.model import Demand, Resources
from evenhand.simulator.scenarios import replay
from tests.allocator.busy_cluster import BusyCluster
from tests.allocator.depth import TIME_LIMIT, fewer_examples
from tests.allocator.fair_trees import NAMES, floors, joining_steps, random_shape, random_tree, setup_steps
from tests.allocator.rig import Rig

pytestmark = TIME_LIMIT
seeds = st.integers(0, 2**32)
machines = st.fixed_dictionaries(dict.fromkeys(NAMES, st.integers(20, 200)))
shapes = st.dictionaries(st.sampled_from(NAMES), st.integers(1, 12), min_size=1)
flat_roles = st.dictionaries(st.sampled_from("abcde"), shapes, min_size=2)
nested_roles = st.dictionaries(st.sampled_from(["a", "a/x", "a/y", "a/x/p", "b/x", "b/y", "c"]), shapes, min_size=2)
weightings = st.dictionaries(st.sampled_from(["a", "b", "c", "a/x"]), st.integers(1, 5))


def fill(agents, shape_by_role, weights=None, counts=None):
    """How many tasks each role is given in one cycle on an empty cluster, and what is left on each agent."""
    left = {f"n{index}": Resources.of(**amounts) for index, amounts in enumerate(agents)}
    rig = Rig(**{name: str(resources) for name, resources in left.items()})
    for role, weight in (weights or {}).items():
        rig.role(role, weight=weight)
    for role, shape in shape_by_role.items():
        rig.join(role, Demand("e", Resources.of(**shape), (counts or {}).get(role)))
    tasks = Counter()
    for offer in rig.allocate(0):
        tasks[offer.role] += offer.entries["e"]
        left[offer.agent_id] -= offer.resources
    return tasks, list(left.values())


@given(machines, flat_roles, weightings)
def test_sharing_incentive(machine, shape_by_role, weights):
    """On one machine and a flat tree, a role gets its weight's part of the cluster less one task of everyone's.

    With equal weights, that is within one average task of an even split.
    """
    tasks, _ = fill([machine], shape_by_role, weights)
    size = {role: max(Fraction(shape[name], machine[name]) for name in shape) for role, shape in shape_by_role.items()}
    all_weights = sum(weights.get(role, 1) for role in shape_by_role)
    for role in shape_by_role:
        assert tasks[role] * size[role] >= Fraction(weights.get(role, 1), all_weights) * (1 - sum(size.values()))


@given(machines, flat_roles)
def test_envy_freeness(machine, shape_by_role):
    """On one machine and a flat tree of equal weights, nobody could run more in another's holdings less one task."""
    tasks, _ = fill([machine], shape_by_role)
    for role, shape in shape_by_role.items():
        for other, others_shape in shape_by_role.items():
            could_run = min((tasks[other] - 1) * others_shape.get(name, 0) // shape[name] for name in shape)
            assert could_run <= tasks[role]


@given(st.lists(machines, min_size=1, max_size=3), nested_roles, weightings)
def test_pareto_efficiency(agents, shape_by_role, weights):
    """On any tree and agents, no further task fits without taking one away or moving one."""
    _, left = fill(agents, shape_by_role, weights)
    assert not any(free.contains(Resources.of(**shape)) for free in left for shape in shape_by_role.values())


@given(st.lists(machines, min_size=1, max_size=2), nested_roles, weightings, st.integers(1, 30), st.integers(1, 10**6))
def test_inflating_a_count_gains_nothing(agents, shape_by_role, weights, needed, extra):
    """On any tree and agents, within a cycle."""
    liar = next(iter(shape_by_role))
    honest, _ = fill(agents, shape_by_role, weights, {liar: needed})
    inflated, _ = fill(agents, shape_by_role, weights, {liar: needed + extra})
    assert min(inflated[liar], needed) == honest[liar]


def turnover(weights, leaves, seed):
    churn = {"op": "churn", "steps": 600, "at_least": floors(weights, leaves)}
    return replay({"steps": [*setup_steps(weights, leaves), churn]}, seed=seed)


@fewer_examples(6)
@given(st.integers(0, 299), st.integers(0, 1))
def test_every_leaf_keeps_its_entitlement_under_turnover(tree, churn_seed):
    """To within two tasks, on one machine, with tasks of 1% of it that end at random, all asked for from the start.

    The order alone does not give this on every tree (see the next test), so it is held over a fixed set of 300.
    """
    assert turnover(*random_tree(Random(tree)), churn_seed) is None


def test_holds_win_back_a_leafs_entitlement_from_a_sibling_that_lives_on_scraps():
    """Only a/b fits the gaps in disk, and the CPUs that it takes with them count against a/a/a's parent."""
    weights = {"a": 1, "a/a": 3, "a/a/a": 2, "a/a/b": 1, "a/b": 1, "a/c": 1, "b": 2, "b/a": 1, "b/b": 1}
    leaves = {
        "a/a/a": ({"cpus": 5, "mem": 10, "disk": 10}, None),
        "a/a/b": ({"mem": 5, "disk": 10}, 88),
        "a/b": ({"cpus": 10, "disk": 5}, None),
        "a/c": ({"cpus": 10, "mem": 1, "disk": 10}, None),
        "b/a": ({"mem": 10, "disk": 10}, None),
        "b/b": ({"cpus": 10, "disk": 1}, 56),
    }
    cluster, random, seen = BusyCluster(), Random(0), Counter()
    for role, weight in weights.items():
        cluster.role(role, weight=weight)
    for role, (shape, tasks) in leaves.items():
        cluster.want(role, str(Resources.of(**shape)), tasks)
    cluster.agent("pool", str(Resources.of(**dict.fromkeys(NAMES, 1000))))
    cluster.settle()
    for _ in range(900):
        cluster.end(random.choice(list(cluster.tasks)))
        cluster.advance(300)
        seen += cluster.running()
    assert not {role: seen[role] / 900 for role, floor in floors(weights, leaves).items() if seen[role] < 900 * floor}


@fewer_examples(6)
@given(seeds, st.integers(1, 8), st.booleans())
def test_new_sub_roles_take_nothing_from_a_neighbour(seed, newcomers, holds_for_good):
    """On one machine, with tasks of 1% of it. The tenant that adds them may hold its old tasks for good."""
    random = Random(seed)
    weights = {"a": random.randint(1, 3), "b": random.randint(1, 3), "b/old": 1}
    shape = random_shape(random)
    leaves = {"a": (shape, None), "b/old": (shape, None)}
    added = {f"b/new{index}": (random.choice((shape, random_shape(random))), None) for index in range(newcomers)}
    churn = {"op": "churn", "keep": ["b/old"] * holds_for_good, "at_least": {"a": floors(weights, leaves)["a"]}}
    steps = [*setup_steps(weights, leaves), churn | {"steps": 0}, *joining_steps(added), churn | {"steps": 400}]
    assert replay({"steps": steps}, seed=seed) is None
