import os
from types import SimpleNamespace

import pytest

from evenhand.agent.detect import with_detected
from evenhand.model import Resources

GIB = 2**30


@pytest.mark.parametrize(
    ("mem_gib", "disk_gib", "sizes"), [(16, 100, "mem:15Gi;disk:95Gi"), (1, 8, "mem:512;disk:4Gi")]
)
def test_what_is_not_mentioned_is_detected(tmp_path, monkeypatch, mem_gib, disk_gib, sizes):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {2, 5, 6})
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=mem_gib * GIB))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(total=disk_gib * GIB))
    expected = Resources.parse(f"cpus:3;{sizes};ports:[31000-32000];licenses:4")
    assert with_detected("licenses:4", tmp_path) == expected


def test_this_machine_is_detected_before_the_work_dir_exists(tmp_path):
    found = with_detected("", tmp_path / "not/yet")
    assert found.amount("cpus") == len(os.sched_getaffinity(0))
    assert found.amount("mem") > 0 and found.amount("disk") > 0


def test_a_zero_an_alias_or_a_reservation_counts_as_a_mention(tmp_path):
    found = with_detected("cpu:0;memory(ads):64;disk:0;gpus:0;ports:[]", tmp_path)
    assert found == Resources.parse("mem(ads):64")


def test_no_more_is_detected_than_the_agents_own_cgroup_allows(tmp_path, monkeypatch):
    monkeypatch.setattr("evenhand.agent.detect.own_limits", lambda: (0.5, 512 * 2**20))
    assert with_detected("disk:0;ports:[]", tmp_path) == Resources.of(cpus=0.5, mem=256)
