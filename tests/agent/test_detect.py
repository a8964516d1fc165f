import os
from types import SimpleNamespace

import pytest

from evenhand.agent.detect import detect_gpus, devices_to_assign, with_detected
from evenhand.model import Resources
from tests.model.refusals import refusal

GIB = 2**30


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts a script with the given body alone on PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(body):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("visible", "devices"),
    [
        (None, ["0", "1", "2"]),
        ("", []),
        ("-1", []),
        ("2, 0", ["2", "0"]),
        ("1,9,0", ["1"]),
        ("GPU-bb,GPU-aa11", ["2", "0"]),
        ("GPU-aa", []),
        ("MIG-1234", ["MIG-1234"]),
    ],
)
def test_gpus_are_those_the_agent_may_see(nvidia_smi, monkeypatch, visible, devices):
    nvidia_smi("echo '0, GPU-aa11'; echo '1, GPU-aa22'; echo '2, GPU-bb33'")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert detect_gpus() == devices


def test_without_nvidia_smi_there_are_no_gpus(nvidia_smi, caplog):
    assert detect_gpus() == []
    assert not caplog.records


def test_a_failing_nvidia_smi_is_logged(nvidia_smi, caplog):
    nvidia_smi("echo 'Driver/library version mismatch'; exit 18")
    assert detect_gpus() == []
    assert "nvidia-smi failed" in caplog.text


@pytest.mark.parametrize(
    ("mem_gib", "disk_gib", "sizes"), [(16, 100, "mem:15Gi;disk:95Gi"), (1, 8, "mem:512;disk:4Gi")]
)
def test_what_is_not_mentioned_is_detected(tmp_path, monkeypatch, mem_gib, disk_gib, sizes):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {2, 5, 6})
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=mem_gib * GIB))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=disk_gib * GIB))
    expected = Resources.parse(f"cpus:3;{sizes};gpus:2;ports:[31000-32000];licenses:4")
    assert with_detected("licenses:4", tmp_path, ["0", "1"]) == expected


def test_this_machine_is_detected_before_the_work_dir_exists(tmp_path):
    found = with_detected("", tmp_path / "not/yet", [])
    assert found.amount("cpus") == len(os.sched_getaffinity(0))
    assert found.amount("mem") > 0 and found.amount("disk") > 0


def test_a_zero_an_alias_or_a_reservation_counts_as_a_mention(tmp_path):
    found = with_detected("cpu:0;memory(ads):64;disk:0;gpus:0;ports:[]", tmp_path, ["0"])
    assert found == Resources.parse("mem(ads):64")


def test_fewer_stated_gpus_take_the_first_devices(caplog):
    assert devices_to_assign(Resources.parse("gpus:1;gpus(ml):1"), ["3", "5", "6"]) == ["3", "5"]
    assert not caplog.records


def test_more_stated_gpus_are_numbered_from_zero_with_one_warning(nvidia_smi, caplog):
    assert devices_to_assign(Resources.parse("gpus:3"), []) == ["0", "1", "2"]
    assert len(caplog.records) == 1


@pytest.mark.parametrize("visible", ["2,3", "", "-1"])
def test_hidden_gpus_are_never_handed_out(nvidia_smi, monkeypatch, visible):
    nvidia_smi("for n in 0 1 2 3; do echo $n, GPU-$n; done")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    error = refusal(devices_to_assign, Resources.parse("gpus:3"), detect_gpus())
    assert error.field == "resources.gpus" and "CUDA_VISIBLE_DEVICES" in error.message


def test_no_more_is_detected_than_the_agents_own_cgroup_allows(tmp_path, monkeypatch):
    monkeypatch.setattr("evenhand.agent.detect.own_limits", lambda: (0.5, 512 * 2**20))
    assert with_detected("disk:0;ports:[]", tmp_path, []) == Resources.of(cpus=0.5, mem=256)
