"""What a look at the drivers finds, and what a task is then told."""

import ctypes.util
import shutil
from dataclasses import replace

import pytest

from evenhand.agent.gpus import MachineGpus, Vendor
from evenhand.agent.runtime.environment import gpu_variables
from evenhand.model import Gpu
from evenhand.model.tasks import AGENT_VARIABLES
from tests.agent.gpus.drivers import (
    A100,
    CRASH,
    HANG,
    LOST,
    MISMATCH,
    NO_PERMISSION,
    NOT_LOADED,
    NOT_SUPPORTED,
    Card,
    cards,
)
from tests.model.refusals import refusal

SLICED = Card("mmmm", minor=2, slices={0: (1, 0), 3: (2, 0), 4: (2, 1)})


def names(nodes):
    return [node.name for node in nodes]


def losses(machine):
    return {device.id: device.lost for device in machine.devices if device.lost}


def masks(machine, ids, confined=False):
    variables = gpu_variables(dict.fromkeys(ids, 1000), machine, confined=confined)
    assert variables.keys() <= AGENT_VARIABLES
    return [variables.get(f"{name}_VISIBLE_DEVICES") for name in ("CUDA", "ROCR", "HIP")]


def test_cards_have_their_index_as_id_and_their_minor_number_as_node(drivers):
    drivers.install(Card("aaaa", minor=1), Card("bbbb", minor=0, model="Tesla T4", gib=15, knows_mig=False))
    first, second = (machine := drivers.look()).devices
    assert (first.gpu, names(first.nodes)) == (Gpu("0", "GPU-aaaa", A100, 40960), ["nvidia1"])
    assert (second.gpu, names(second.nodes)) == (Gpu("1", "GPU-bbbb", "Tesla T4", 15360), ["nvidia0"])
    assert (machine.failure, machine.vendors) == ("", {Vendor.NVIDIA})


def test_a_card_that_cannot_say_everything_still_works(drivers):
    drivers.install(Card("aaaa", minor=-1, memory_error=NOT_SUPPORTED))
    [device] = (machine := drivers.look()).devices
    assert (device.gpu.memory_mib, device.nodes, device.lost) == (0, (), "")
    assert "EVENHAND_GPU_MEMORY_MIB" not in gpu_variables({"0": 500}, machine, confined=False)


def test_mig_slices_are_devices_and_their_card_is_not(drivers):
    drivers.install(Card("aaaa"), SLICED, Card("eeee", minor=1, slices={}))
    minors = "config 1\ngpu1/gi2/access 156\ngpu2/gi2/access 291\ngpu2/gi2/ci0/access 292\ngpu2/gi2/ci1/access 293"
    drivers.write("proc/driver/nvidia-caps/mig-minors", minors)
    machine = drivers.look()
    sizes = {device.id: device.gpu.memory_mib for device in machine.devices}
    assert sizes == {"0": 40960, "MIG-mmmm-0": 10240, "MIG-mmmm-3": 5120, "MIG-mmmm-4": 5120}
    assert names(machine.devices[3].nodes) == ["nvidia2", "nvidia-cap291", "nvidia-cap293"]
    assert {"nvidia1", "nvidia-cap292"} <= {*names(machine.nodes)}
    assert masks(machine, ["0"])[0] == "GPU-aaaa" and masks(machine, ["MIG-mmmm-3"], confined=True)[0] == "MIG-mmmm-3"


@pytest.mark.parametrize(
    ("visible", "ids"),
    [
        ("", []),
        ("-1", []),
        ("2, 0", ["2", "0"]),
        ("1,9,0", ["1"]),
        ("1,GPU-aa22,0", ["1"]),
        ("GPU-bb,GPU-aa11", ["2", "0"]),
        ("GPU-aa", []),
        ("3", ["MIG-mmmm-0", "MIG-mmmm-3", "MIG-mmmm-4"]),
        ("MIG-mmmm-4,MIG-GPU-mmmm/1/0,MIG-mmmm-0", ["MIG-mmmm-4", "MIG-GPU-mmmm/1/0"]),
        ("MIG-other", []),
    ],
)
def test_the_agents_own_mask_hides_devices_but_not_their_nodes(drivers, monkeypatch, visible, ids):
    drivers.install(Card("aa11", 0), Card("aa22", 1), Card("bb33", 3), SLICED)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine = drivers.look()
    assert [device.id for device in machine.devices] == ids
    assert sorted(names(machine.nodes)) == ["nvidia0", "nvidia1", "nvidia2", "nvidia3"]


def test_a_card_that_is_kept_from_the_agent_is_not_counted(drivers):
    drivers.install(Card("aaaa", handle_error=NO_PERMISSION), Card("bbbb", minor=1))
    assert [(device.id, device.gpu.uuid) for device in drivers.look().devices] == [("0", "GPU-bbbb")]


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="this machine has NVML")
def test_a_missing_library_is_a_failure_only_where_the_module_is_loaded(drivers, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    assert drivers.look() == MachineGpus() and not (drivers.folder / "gpus.json").exists()
    drivers.write("proc/driver/nvidia/version")
    assert "libnvidia-ml.so.1: cannot open" in drivers.look().failure


def test_a_missing_module_is_a_failure_only_where_there_is_a_card(drivers):
    drivers.install(init=NOT_LOADED)
    drivers.write("sys/bus/pci/devices/0000:07:00.0/vendor", "0x10de")
    drivers.write("sys/bus/pci/devices/0000:07:00.0/class", "0x060400")
    assert drivers.look() == MachineGpus()
    drivers.write("sys/bus/pci/devices/0000:07:00.0/class", "0x030200")
    assert drivers.look().failure == "NVML: Driver Not Loaded"


@pytest.mark.parametrize(
    ("init", "cause"), [(MISMATCH, "Driver/library version mismatch"), (CRASH, "by signal 9"), (HANG, "within 0.5 s")]
)
def test_a_failing_driver_loses_the_devices_that_it_last_listed(drivers, monkeypatch, init, cause):
    drivers.install(Card("aaaa"), SLICED)
    before = drivers.look()
    drivers.install(init=init)
    monkeypatch.setattr("evenhand.agent.gpus.nvidia.ANSWER_SECONDS", 0.5 if init == HANG else 30)
    machine = drivers.look()
    assert cause in machine.failure and [*losses(machine).values()] == [machine.failure] * 4
    assert [device.gpu for device in machine.devices] == [device.gpu for device in before.devices]


@pytest.mark.parametrize("fault", [{"handle_error": LOST}, {"memory_error": LOST}, None])
def test_a_lost_card_moves_no_id_and_no_mask(drivers, monkeypatch, fault):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    a, b, c, d = cards(4)
    drivers.install(a, b, c, d)
    before = drivers.look()
    drivers.install(a, *([replace(b, **fault)] if fault else []), c, d)
    machine = drivers.look()
    assert [device.gpu for device in machine.devices] == [device.gpu for device in before.devices]
    assert [*losses(machine)] == ["1"] and ("GPU is lost" if fault else "no longer lists it") in losses(machine)["1"]
    assert masks(machine, "2")[0] == ("GPU-cccc" if fault else "1")
    drivers.install(a, b, c, d)
    assert drivers.look() == before


def test_a_card_that_only_the_kernel_has_is_a_failure(drivers):
    drivers.install(Card("aaaa"))
    for number in range(2):
        drivers.write(f"dev/nvidia{number}")
        drivers.write(f"proc/driver/nvidia/gpus/0000:0{number}:00.0/information")
    assert drivers.look().failure == "NVML lists 1 of the 2 cards that the kernel has"


def test_a_new_card_takes_the_id_of_the_one_that_it_was_put_in_for_or_else_a_new_one(drivers):
    a, b, c, d = cards(4)
    for installed in [(a, b), (c, b), (d, c, b)]:
        drivers.install(*installed)
        machine = drivers.look()
    assert [device.gpu.uuid for device in machine.devices] == ["GPU-cccc", "GPU-bbbb", "GPU-dddd"]
    assert not losses(machine) and masks(machine, "02")[0] == "1,0"


def ids_by_name(machine):
    return {device.gpu.uuid.removeprefix("GPU-"): device.id for device in machine.devices}


def test_a_held_card_keeps_its_id_whatever_the_list_says(drivers):
    _, b, c = cards(3)
    drivers.install(b, c)
    assert ids_by_name(drivers.look()) == {"bbbb": "0", "cccc": "1"}
    assert ids_by_name(drivers.look({"1": "GPU-bbbb"})) == ids_by_name(drivers.look()) == {"cccc": "0", "bbbb": "1"}


def test_no_other_card_takes_the_id_of_a_held_one_that_is_away(drivers):
    a, b, c = cards(3)
    for installed in [(a, b), (a, c), (a, c, b)]:
        drivers.install(*installed)
        machine = drivers.look({"1": "GPU-bbbb"})
    assert ids_by_name(machine) == {"aaaa": "0", "bbbb": "1", "cccc": "2"}


def test_a_held_card_moves_none_of_the_other_maker(drivers, monkeypatch):
    drivers.install(Card("aaaa"))
    drivers.add_amd(1, unique_id=7)
    drivers.look({"0": "GPU-aaaa"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "0")
    assert drivers.ids() == ["0"]


def test_a_damaged_list_is_passed_over_and_a_newer_one_refused(drivers, caplog):
    drivers.install(*cards(2))
    (drivers.folder / "gpus.json").write_text('{"version": 1, "nvidia": [{}]}')
    assert drivers.ids() == ["0", "1"] and "cannot read" in caplog.text
    (drivers.folder / "gpus.json").write_text('{"version": 2}')
    assert "newer Evenhand" in refusal(drivers.look).message


def test_a_task_learns_its_part_and_counts_from_zero_if_it_is_confined(drivers):
    drivers.install(*cards(3))
    machine = drivers.look()
    assert gpu_variables({"2": 250}, machine, confined=False) == {
        "EVENHAND_GPUS": "2",
        "EVENHAND_GPU_FRACTION": "0.25",
        "EVENHAND_GPU_MEMORY_MIB": "10240",
        "CUDA_VISIBLE_DEVICES": "2",
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    assert (masks(machine, "21")[0], masks(machine, "21", confined=True)[0]) == ("1,2", "0,1")


@pytest.fixture
def amd(drivers):
    for node in (1, 2, 3, 10):
        drivers.add_amd(node, unique_id=0xAB00 + node)
    return drivers


def test_amd_cards_are_read_from_the_topology(amd):
    amd.add_amd(11, model="")
    *_, fourth, fifth = amd.look().devices
    assert fourth.gpu == Gpu("3", "GPU-000000000000ab0a", "AMD Instinct MI210", 65536)
    assert (names(fourth.nodes), fifth.gpu) == (["renderD137", "card10"], Gpu("4", "", "gfx90a", 65536))


@pytest.mark.parametrize(
    ("variables", "ids"),
    [
        ({"ROCR": "3,1"}, "31"),
        ({"ROCR": ""}, ""),
        ({"ROCR": "GPU-000000000000AB02"}, "1"),
        ({"HIP": "2"}, "2"),
        ({"ROCR": "2,3", "HIP": "1"}, "3"),
        ({"ROCR": "2,3", "HIP": "2,3"}, ""),
        ({"ROCR": "2,3", "CUDA": "0"}, "2"),
        ({"HIP": "1", "CUDA": "0"}, "1"),
    ],
)
def test_hip_counts_within_rocr(amd, monkeypatch, variables, ids):
    for name, value in variables.items():
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", value)
    assert amd.ids() == [*ids]


def test_no_amd_mask_applies_twice(amd):
    machine = amd.look()
    assert masks(machine, "13") == ["0,1", "1,3", "0,1"]
    assert masks(machine, "13", confined=True) == ["0,1", "0,1", "0,1"]
    assert masks(machine, "") == ["", "", ""]


def test_a_lost_amd_card_moves_no_id(amd):
    amd.look()
    shutil.rmtree(amd.root / "sys/class/kfd/kfd/topology/nodes/2")
    machine = amd.look()
    assert [*losses(machine)] == ["1"] and masks(machine, "3")[1] == "2"


def test_partitions_with_one_uuid_are_separate_devices(drivers):
    for node in (1, 2):
        drivers.add_amd(node, unique_id=7)
    assert [(device.id, device.gpu.uuid) for device in drivers.look().devices] == [("0", ""), ("1", "")]


def test_built_in_graphics_count_but_are_offered_only_under_a_mask(drivers, monkeypatch):
    drivers.add_amd(1, gib=1)
    assert drivers.look() == MachineGpus()
    drivers.add_amd(2)
    assert drivers.ids() == ["1"]
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    assert drivers.ids() == ["0"]


def test_with_two_makers_nvidia_comes_first_and_the_other_is_hidden(amd, monkeypatch):
    amd.install(*cards(2))
    assert masks(amd.look(), "1") == ["1", "", ""]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1,2")
    assert masks(amd.look(), "2") == ["", "2", "0"]
