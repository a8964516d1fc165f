"""GPUs as devices, and the amounts of them that a task or an agent may have."""

import pytest

from evenhand.model import AgentSpec, Demand, Gpu, GpuName, Resources, RolePolicy, TaskSpec, parse_amounts
from evenhand.model.agents import gpus_of
from evenhand.model.demand import MAX_AVOIDED_GPUS
from evenhand.model.gpus import MAX_GPUS
from tests.model.refusals import refusal

ASKERS = pytest.mark.parametrize(
    "ask", [lambda size: TaskSpec("t", "true", size), lambda size: Demand("d", size)], ids=["task", "demand"]
)
ONE = Resources.of(gpus=1)


@ASKERS
@pytest.mark.parametrize(("amount", "thousandths"), [("0.001", 1), ("0.25", 250), ("0.999", 999), ("2", 2000)])
def test_a_task_has_whole_gpus_or_a_part_of_one(ask, amount, thousandths):
    size = Resources.parse(f"gpus:{amount}")
    assert ask(size) and size.scalars == {"gpus": thousandths}


@ASKERS
@pytest.mark.parametrize("text", ["gpus:1.5", "gpus:1.001", "gpus:0.75;gpus:0.75"])
def test_a_task_cannot_have_both(ask, text):
    error = refusal(ask, Resources.parse(text))
    assert error.field.endswith(".gpus") and "a part of one GPU such as 0.25" in error.message


def test_a_limit_may_be_any_amount():
    assert RolePolicy(limit=parse_amounts("gpus:1.5")).limit == {"gpus": 1500}


@pytest.mark.parametrize(
    ("text", "ids", "field"),
    [
        ("gpus:0.5", "", "resources.gpus"),
        ("gpus:0.5;gpus(a):0.5", "", "resources.gpus"),
        (f"gpus:{MAX_GPUS + 1}", "", "resources.gpus"),
        ("gpus:2", "0", "gpus"),
        ("cpus:1", "0", "gpus"),
        ("gpus:2", "00", "gpus"),
    ],
)
def test_an_agent_has_whole_gpus_and_lists_each_once(text, ids, field):
    assert refusal(lambda: AgentSpec("a", Resources.parse(text), gpus=list(map(Gpu, ids)))).field == field


def test_gpus_that_are_not_listed_are_numbered_with_the_reserved_ones():
    resources = Resources.parse("gpus:1;gpus(a):1")
    assert [gpu.id for gpu in gpus_of(AgentSpec("a", resources))] == ["0", "1"]
    assert [gpu.id for gpu in gpus_of(AgentSpec("a", resources, gpus=[Gpu("3"), Gpu("2")]))] == ["3", "2"]


def test_a_devices_attributes_round_its_memory_as_its_maker_does():
    card = Gpu("0", model="NVIDIA H100 80GB HBM3", memory_mib=81559)
    assert card.attributes == {"gpu_model": "NVIDIA H100 80GB HBM3", "gpu_memory": "80Gi"}
    assert Gpu("0").attributes == {}


@pytest.mark.parametrize("wrong", [{"id": ""}, {"id": "0,1"}, {"model": "a\nb"}, {"uuid": 1}, {"memory_mib": -1}])
def test_a_device_is_checked(wrong):
    assert [refusal(lambda: Gpu(**{"id": "0", **wrong})).field] == list(wrong)


def test_demand_that_avoids_gpus_can_be_a_key():
    names = [GpuName("a", str(number)) for number in range(MAX_AVOIDED_GPUS)]
    assert len({Demand("d", ONE, avoid_gpus=names), Demand("d", ONE, avoid_gpus=tuple(names))}) == 1


@pytest.mark.parametrize(
    ("shape", "names"),
    [
        (ONE, [GpuName("a", str(number)) for number in range(MAX_AVOIDED_GPUS + 1)]),
        (ONE, ["a/0"]),
        (ONE, [GpuName("a", 0)]),
        (Resources.of(cpus=1), [GpuName("a", "0")]),
        (None, [GpuName("a", "0")]),
    ],
)
def test_only_a_shape_with_gpus_avoids_some_and_names_them_properly(shape, names):
    assert refusal(lambda: Demand("d", shape, avoid_gpus=names)).field == "avoid_gpus"
