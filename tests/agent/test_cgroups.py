"""Version 2's rules, against a tree of plain files that keeps them as the kernel does."""

import errno
import math
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from evenhand.agent.isolation import cgroups
from evenhand.agent.isolation.cgroups import AGENT_LEAF, NoCgroups, open_cgroups, own_limits
from evenhand.agent.supervisor import cgroups as task_cgroups
from evenhand.agent.supervisor import memory
from evenhand.agent.supervisor.loop import Loop
from evenhand.agent.supervisor.memory import KernelWatch

ME = str(os.getpid())
FILES = {
    "memory": ["memory.max", "memory.swap.max", "memory.oom.group", "memory.events"],
    "cpu": ["cpu.max", "cpu.weight"],
}


def words(path):
    return path.read_text().split()


class FakeKernel:
    def __init__(self, folder, monkeypatch):
        self.proc, self.root = folder, folder / "mount point"
        self._mkdir, self._rmdir = os.mkdir, os.rmdir
        self.root.mkdir()
        self._fill(self.root, ["memory", "cpu"])
        (self.root / "cgroup.type").unlink()
        mount_point = str(self.root).replace(" ", r"\040")
        (folder / "mountinfo").write_text(f"30 1 0:26 / {mount_point} rw shared:4 - cgroup2 cgroup2 rw\n")
        self.write(f"{self.root}/cgroup.procs", ME)
        monkeypatch.setattr(os, "mkdir", self.mkdir)
        monkeypatch.setattr(os, "rmdir", self.rmdir)
        monkeypatch.setattr(cgroups, "_leaf_users", type(cgroups._leaf_users)())
        for module in (cgroups, task_cgroups):
            monkeypatch.setattr(module, "write_control", self.write)

    def enter_unit(self, controllers="+memory +cpu", path="unit"):
        unit = self.root
        for name in path.split("/"):
            self.write(f"{unit}/cgroup.subtree_control", controllers)
            unit /= name
            unit.mkdir()
        self.write(f"{unit}/cgroup.procs", ME)
        return unit

    def mkdir(self, path, mode=0o755):
        self._mkdir(path, mode)
        if Path(path).is_relative_to(self.root):
            self._fill(Path(path), words(Path(path).parent / "cgroup.subtree_control"))

    def rmdir(self, path, **options):
        if Path(path).is_relative_to(self.root):
            if words(Path(path) / "cgroup.procs"):
                raise OSError(errno.EBUSY, "busy", path)
            for file in Path(path).iterdir():
                file.unlink()
        self._rmdir(path, **options)

    def write(self, path, value):
        path = Path(path)
        group, old = path.parent, words(path)
        is_root = group == self.root
        if path.name == "cgroup.subtree_control":
            added = {word[1:] for word in value.split() if word[0] == "+"}
            if added and words(group / "cgroup.procs") and not is_root:
                raise OSError(errno.EBUSY, "busy", path)
            value = " ".join(added | {name for name in old if f"-{name}" not in value.split()})
        elif path.name == "cgroup.procs":
            if words(group / "cgroup.subtree_control") and not is_root:
                raise OSError(errno.EBUSY, "busy", path)
            for members in self.root.rglob("cgroup.procs"):
                members.write_text(" ".join(set(words(members)) - {value}))
            (self.proc / "cgroup").write_text(f"0::{Path('/') / group.relative_to(self.root)}\n")
            value = " ".join({*old, value})
        path.write_text(value)

    def _fill(self, group, controllers):
        for name in ["cgroup.procs", "cgroup.subtree_control", "cgroup.type", "cgroup.kill"]:
            (group / name).touch()
        for controller in controllers:
            for name in FILES[controller]:
                (group / name).touch()
        (group / "cgroup.controllers").write_text(" ".join(controllers))


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    return FakeKernel(tmp_path, monkeypatch)


@pytest.fixture
def systemctl(tmp_path, monkeypatch):
    """Takes the script that stands in for it. Until then there is none."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(script):
        (tmp_path / "systemctl").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "systemctl").chmod(0o755)

    return install


def folders(group):
    return [path.name for path in group.iterdir() if path.is_dir()]


def make_group(found, millicpus=1500):
    plan, counter, _ = found.plan("a", 64, millicpus)
    task_cgroups.create_cgroups(plan)
    return Path(counter).parent


def test_agents_share_one_leaf_and_the_last_leaves_nothing(kernel):
    unit = kernel.enter_unit()
    first, second = open_cgroups(kernel.proc), open_cgroups(kernel.proc)
    assert (first.memory, second.memory, words(unit / AGENT_LEAF / "cgroup.procs")) == (unit, unit, [ME])
    first.close()
    assert task_cgroups.remove_cgroups([str(make_group(second))])
    second.close()
    assert (folders(unit), words(unit / "cgroup.subtree_control"), words(unit / "cgroup.procs")) == ([], [], [ME])


@pytest.mark.parametrize(
    ("millicpus", "quota", "weight"),
    [
        (1500, "150000 100000", "150"),
        (20, "2000 100000", "2"),
        (1, "1000 1000000", "1"),
        (0, "", "1"),
        (200_000, "20000000 100000", "10000"),
    ],
)
def test_a_tasks_settings(kernel, millicpus, quota, weight):
    kernel.enter_unit()
    group = make_group(open_cgroups(kernel.proc), millicpus)
    found = [(group / name).read_text() for name in (*FILES["memory"][:3], *FILES["cpu"])]
    assert found == [str(64 * 2**20), "0", "1", quota, weight]


def test_tasks_that_are_kept_keep_their_limits(kernel):
    unit = kernel.enter_unit()
    found = open_cgroups(kernel.proc)
    make_group(found)
    found.close()
    assert sorted(words(unit / "cgroup.subtree_control")) == ["cpu", "memory"]


def test_a_leaf_that_systemd_made_is_used_and_left(kernel):
    unit = kernel.enter_unit()
    (unit / AGENT_LEAF).mkdir()
    kernel.write(f"{unit}/{AGENT_LEAF}/cgroup.procs", ME)
    found = open_cgroups(kernel.proc)
    found.close()
    assert (found.memory, folders(unit)) == (unit, [AGENT_LEAF])


def test_a_group_shared_with_others_is_not_touched(kernel):
    unit = kernel.enter_unit()
    (unit / "cgroup.procs").write_text(f"{ME} 4194305")
    with pytest.raises(NoCgroups, match="other processes share"):
        open_cgroups(kernel.proc)
    assert (folders(unit), words(unit / "cgroup.procs")) == ([], [ME, "4194305"])


@pytest.mark.parametrize(("user", "command"), [(0, "`systemd-run --scope"), (1000, "`systemd-run --user --scope")])
def test_the_hint_is_a_command_that_the_user_may_run(kernel, monkeypatch, user, command):
    (kernel.enter_unit() / "cgroup.procs").write_text(f"{ME} 4194305")
    monkeypatch.setattr(os, "geteuid", lambda: user)
    with pytest.raises(NoCgroups, match=command):
        open_cgroups(kernel.proc)


@pytest.mark.parametrize(
    ("path", "question"),
    [("system.slice/a.service", "*Group -- a.service"), ("user@7.service/a.scope", "*--user -- a.scope")],
)
def test_a_unit_that_is_not_delegated_is_not_touched(kernel, systemctl, path, question):
    unit = kernel.enter_unit(path=path)
    pattern = question.replace(" ", "?")
    systemctl(f'case "$*" in {pattern}) echo ControlGroup=/{path}; echo Delegate=no;; esac')
    with pytest.raises(NoCgroups, match="systemd has not delegated"):
        open_cgroups(kernel.proc)
    assert (folders(unit), words(unit / "cgroup.subtree_control"), words(unit / "cgroup.procs")) == ([], [], [ME])


@pytest.mark.parametrize(
    "script",
    ["echo ControlGroup=/a.scope; echo Delegate=yes", "echo ControlGroup=; echo Delegate=no", "exit 1", None],
    ids=["delegated", "unknown unit", "no systemd", "no systemctl"],
)
def test_a_unit_is_used_unless_systemd_claims_it(kernel, systemctl, script):
    unit = kernel.enter_unit(path="a.scope")
    if script:
        systemctl(script)
    assert open_cgroups(kernel.proc).memory == unit


def test_the_root_needs_no_leaf(kernel):
    assert open_cgroups(kernel.proc).memory == kernel.root
    assert folders(kernel.root) == []


def test_memory_is_needed_and_cpu_is_not(kernel):
    unit = kernel.enter_unit("+memory")
    assert open_cgroups(kernel.proc).cpu is None
    (unit / "cgroup.controllers").write_text("cpu")
    with pytest.raises(NoCgroups, match="memory controller"):
        open_cgroups(kernel.proc)


@pytest.mark.parametrize("own", ["0::/../elsewhere", "3:memory:/"])
def test_a_group_that_no_mount_shows_is_not_guessed(kernel, own):
    (kernel.proc / "cgroup").write_text(own)
    with pytest.raises(NoCgroups, match="no cgroup file system"):
        open_cgroups(kernel.proc)


@pytest.mark.parametrize(("own_shortages", "verdict"), [(2, memory.OVER_LIMIT), (0, memory.MACHINE_SHORT)])
def test_only_a_kill_counts_as_running_out_and_only_at_its_own_limit_as_the_tasks(tmp_path, own_shortages, verdict):
    counter = tmp_path / "memory.events"
    counter.write_text(f"low 0\nmax 40\noom {own_shortages}\noom_kill 0\noom_group_kill 0\n")
    watch = KernelWatch(Loop(), str(counter), 64)
    watch.catch_up()
    assert not watch.verdict
    counter.write_text(f"low 0\nmax 41\noom {own_shortages}\noom_kill 2\noom_group_kill 1\n")
    watch.catch_up()
    assert watch.verdict == verdict


# The first is as recorded from `import torch` under 128 MiB, the next two from reading a large file over and over.
@pytest.mark.parametrize(
    ("cache_mib", "faults_a_second", "kernel_ticks", "verdict"),
    [(1.5, 1400, 48, memory.THRASHING), (117, 850, 35, 0), (19, 0, 28, 0), (1.5, 1400, -60, 0)],
    ids=["thrashing", "mapping a data set", "streaming a data set", "computing all the same"],
)
def test_what_counts_as_thrashing(tmp_path, monkeypatch, cache_mib, faults_a_second, kernel_ticks, verdict):
    monkeypatch.setattr(memory, "time", SimpleNamespace(monotonic=lambda: second))
    monkeypatch.setattr(memory, "_kernel_ticks_beyond_own", lambda: kernel_ticks * second)
    (tmp_path / "memory.current").write_text(str(128 * 2**20))
    second = 0
    watch = KernelWatch(Loop(), str(tmp_path / "memory.events"), 128)
    while second < 60 and not watch.verdict:
        second = watch.next_check
        table = {"inactive_file": cache_mib * 2**20, "pgmajfault": faults_a_second * second}
        table["workingset_refault_file"] = 130_000 * second
        (tmp_path / "memory.stat").write_text("".join(f"{name} {int(value)}\n" for name, value in table.items()))
        watch.check()
    assert (watch.verdict, second) == (verdict, 20 if verdict else second)


@pytest.mark.parametrize(
    ("kind", "controllers", "files"),
    [
        ("cgroup2", "", {"box/cpu.max": "150000 100000", "box/memory.max": "1024", "box/us/cpu.max": "max 100000"}),
        (
            "cgroup",
            "cpu,memory",
            {
                "box/cpu.cfs_quota_us": "150000",
                "box/cpu.cfs_period_us": "100000",
                "box/us/cpu.cfs_quota_us": "-1",
                "box/us/cpu.cfs_period_us": "100000",
                "box/memory.limit_in_bytes": "9223372036854771712",
                "box/us/memory.limit_in_bytes": "1024",
            },
        ),
    ],
)
def test_the_limits_of_a_container_are_what_the_agent_has(tmp_path, kind, controllers, files):
    (tmp_path / "box/us").mkdir(parents=True)
    (tmp_path / "cgroup").write_text(f"1:{controllers}:/box/us\n")
    (tmp_path / "mountinfo").write_text(f"1 1 0:1 / {tmp_path} rw - {kind} none {controllers or 'rw'}\n")
    assert own_limits(tmp_path) == (math.inf, math.inf)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert own_limits(tmp_path) == (1.5, 1024)
