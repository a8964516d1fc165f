import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.agent.detect import with_detected
from evenhand.agent.gpus import Device, MachineGpus, Vendor
from evenhand.local.machine import divide_machine
from evenhand.model import Gpu, Ranges, Resources
from tests.model.refusals import refusal
from tests.model.strategies import ranges

MACHINE = Resources.parse("cpus:4;mem:900;disk:300;gpus:3;ports:[100-109]")
DEVICES = MachineGpus(tuple(Device(Gpu(each)) for each in "023"), vendors=frozenset([Vendor.NVIDIA]))


def divided(*texts):
    return [str(portion.resources) for portion in divide_machine(texts, MACHINE, DEVICES)]


def test_one_agent_gets_the_whole_machine():
    assert divided("") == [str(MACHINE)]


def test_what_is_detected_is_split():
    assert divided("", "", "") == [
        f"cpus:1.333;mem:300;disk:100;gpus:1;ports:[{ports}]" for ports in ("100-103", "104-106", "107-109")
    ]


def test_stated_amounts_are_for_each_agent_but_stated_ports_are_split():
    text = "cpus:8;mem:0;disk:0;gpus:0;ports:[1-4];ports(ads):[11-12];zones:{a}"
    assert divided(text, text) == [
        "cpus:8;ports:[1-2];zones:{a};ports(ads):[11-11]",
        "cpus:8;ports:[3-4];zones:{a};ports(ads):[12-12]",
    ]


def test_ports_that_one_agent_names_are_not_detected_for_another():
    portions = divide_machine(["ports:[100-101]", ""], MACHINE, MachineGpus())
    assert [portion.resources.ports for portion in portions] == [Ranges([(100, 101)]), Ranges([(102, 109)])]


@pytest.mark.parametrize(
    ("texts", "devices"),
    [
        (["", ""], [["0", "2"], ["3"]]),
        (["", "gpus:2"], [["0"], ["2", "3"]]),
        (["gpus:0", ""], [[], ["0", "2", "3"]]),
        (["gpus:1", "gpus:1;gpus(ads):1", ""], [["0"], ["2", "3"], []]),
    ],
)
def test_no_two_agents_get_the_same_gpu(texts, devices):
    portions = divide_machine(texts, MACHINE, DEVICES)
    assert [portion.gpu_devices for portion in portions] == devices
    assert [portion.resources.flattened().amount("gpus") for portion in portions] == list(map(len, devices))


def test_an_agent_detects_nothing_on_top_of_its_portion(tmp_path):
    for portion in divide_machine(["cpus:0;mem:0;disk:0;ports:[7]"] * 2, MACHINE, MachineGpus()):
        assert with_detected(portion.text, tmp_path) == portion.resources


@given(st.lists(ranges, min_size=1, max_size=4))
def test_each_named_port_goes_to_exactly_one_of_those_who_named_it(wishes):
    portions = divide_machine([f"ports:{wish}" for wish in wishes], MACHINE, MachineGpus())
    granted = [portion.resources.ports for portion in portions]
    assert all(ports <= wish for ports, wish in zip(granted, wishes, strict=True))
    assert sorted(port for ports in granted for port in ports) == sorted({port for wish in wishes for port in wish})


@pytest.mark.parametrize(("text", "cause"), [("gpus:1e9", "maximum"), ("ports:[1];ports(a):[1]", "more than one role")])
def test_impossible_agents_are_refused(text, cause):
    assert cause in refusal(divided, text).message


def test_only_a_machine_without_gpus_may_pretend(monkeypatch):
    assert "4 stated in all, but only 3" in refusal(divided, "gpus:2", "gpus:2").message
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    portions = divide_machine(["gpus:2", "gpus:1"], MACHINE, MachineGpus())
    assert [portion.gpu_devices for portion in portions] == [["0", "1"], ["2"]]
