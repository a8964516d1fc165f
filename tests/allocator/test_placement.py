"""Which of the agents that fit gets a grant."""

import random

import pytest

from evenhand.model import Resources
from tests.allocator.rig import Rig, entry

FOUR_GPUS = "cpus:32;mem:320;gpus:4"
# More than are compared directly, so that both ways of searching are tried.
CROWDS = pytest.mark.parametrize("crowd", [0, 40])


def gpu_rig(crowd, **agents):
    rig = Rig()
    for name, resources in agents.items():
        rig.agent(name, resources, rack="r1")
    for index in range(crowd):
        rig.agent(f"speck{index}", "cpus:0.1", rack="r1")
    return rig


@CROWDS
@pytest.mark.parametrize("where", [(), ["rack=r1"]])
@pytest.mark.parametrize(
    ("shape", "agent"),
    [
        ("cpus:20;mem:10;gpus:1", "small"),
        ("cpus:21;mem:10;gpus:1", "large"),
        ("cpus:1;mem:201;gpus:1", "large"),
        ("cpus:17", "large"),
        ("cpus:21;gpus:1;ports:[80]", "large"),
        ("cpus:32;mem:320;gpus:4", "small"),
    ],
)
def test_a_grant_leaves_each_free_gpu_what_gpu_tasks_usually_need(shape, agent, where, crowd):
    rig = gpu_rig(crowd, small=f"{FOUR_GPUS};ports:[80]", large="cpus:64;mem:640;gpus:4;ports:[80]")
    rig.join("a", entry("e", "cpus:1", 0))
    for _ in range(20):
        rig.release(rig.run("a", "small", "cpus:4;mem:40;gpus:1"))
    rig.ask("a", entry("e", shape, 1, where=where))
    assert rig.offer().agent_id == agent


def test_where_every_agent_would_lose_gpus_the_tightest_does():
    rig = Rig(small=FOUR_GPUS, large="cpus:40;mem:320;gpus:4")
    rig.join("a", entry("e", "cpus:30;gpus:1", 1))
    assert rig.offer().agent_id == "small"


def test_a_frugal_task_takes_a_gpu_that_is_at_risk_already():
    rig = Rig(starved=FOUR_GPUS, empty=FOUR_GPUS)
    rig.join("a", entry("e", "cpus:2;gpus:1", 1))
    rig.run("a", "starved", "cpus:28;gpus:1")
    assert rig.offer().agent_id == "starved"


def test_sparing_gpus_lets_all_of_a_mixed_load_start():
    rig = Rig(first=FOUR_GPUS, second=FOUR_GPUS)
    rig.join("a", entry("heavy", "cpus:16;gpus:1", 2), entry("light", "cpus:5;gpus:1", 6))
    assert [offer.entries for offer in rig.allocate(0)] == [{"heavy": 1, "light": 3}] * 2


@CROWDS
@pytest.mark.parametrize("seed", range(4))
def test_constrained_demand_that_missed_before_finds_the_tightest_agent_after_any_change(seed, crowd):
    chance, rig = random.Random(seed), gpu_rig(crowd)
    free, racks, tasks = {}, {}, []
    rig.join("busy", entry("none", "cpus:1", 0))
    rig.join("a", entry("e", "cpus:4", 1, where=["rack=r1"]))

    def change():
        name = f"n{chance.randrange(8)}"
        if name not in free:
            free[name], racks[name] = 6, chance.choice(["r1", "r2"])
            rig.agent(name, "cpus:6", rack=racks[name])
        elif chance.random() < 0.02:
            rig.remove_agent(name)
            del free[name]
            tasks[:] = [task for task in tasks if task[0] != name]
        elif free[name] and chance.random() < 0.75:
            cpus = chance.randint(1, free[name])
            free[name] -= cpus
            tasks.append((name, cpus, rig.adopt("busy", "busy", name, Resources.of(cpus=cpus))))
        elif tasks:
            name, cpus, allocation = tasks.pop(chance.randrange(len(tasks)))
            free[name] += cpus
            rig.release(allocation)

    outcomes = set()
    for _ in range(400):
        for _ in range(chance.choice([1, 1, 3])):
            change()
        fitting = [cpus for name, cpus in free.items() if racks[name] == "r1" and cpus >= 4]
        offers = rig.allocate(0)
        assert [(racks[each.agent_id], free[each.agent_id]) for each in offers] == [
            ("r1", cpus) for cpus in sorted(fitting)[:1]
        ]
        rig.decline(offers, 0, 0)
        outcomes.add(len(offers))
    assert outcomes == {0, 1}


def test_a_gain_is_found_behind_more_gains_elsewhere_than_are_remembered():
    rig = gpu_rig(0, wanted="cpus:4")
    rig.join("a", entry("e", "cpus:4", 1, where=["rack=r1"]))
    rig.agent("spare", "cpus:8")
    task = rig.run("a", "wanted", "cpus:1")
    assert rig.offers() == []
    rig.release(task)
    for index in range(300):
        rig.agent(f"other{index}", "cpus:8")
    assert rig.offer().agent_id == "wanted"


def test_an_agent_that_one_framework_declined_is_still_found_by_another():
    rig = gpu_rig(0, only="cpus:4")
    rig.join("a", entry("e", "cpus:4", 1, where=["rack=r1"]))
    rig.decline(rig.offer(), 0, 60)
    assert rig.offers() == []
    rig.join("b", entry("e", "cpus:4", 1, where=["rack=r1"]))
    assert rig.offers() == [("b", "only", "cpus:4")]
