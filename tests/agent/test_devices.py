"""The denial of devices by this machine's kernel, in each version of cgroups that it has mounted."""

import os
import random
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from evenhand.agent.isolation import cgroups as agent_cgroups
from evenhand.agent.isolation.devices import Node, deny_program, deny_rules, nodes_at
from evenhand.agent.supervisor import devices
from evenhand.agent.supervisor.cgroups import remove_cgroups
from evenhand.agent.supervisor.devices import count_programs, deny_devices
from tests.agent.stand_in import needs_root

pytestmark = needs_root

NULL, ZERO, FULL = Node("c", 1, 3), Node("c", 1, 5), Node("c", 1, 7)
# Set aside for local use, so they have no driver and name no real device.
SPARE_MAJORS = (60, 61)

# The kernel asks the cgroup about `access` just as about `open`, but no driver is reached.
PROBE = """
import ctypes, errno, os, sys
libc = ctypes.CDLL(None, use_errno=True)
for path in sys.argv[1:]:
    refused = {libc.access(path.encode(), mode) and ctypes.get_errno() for mode in (os.R_OK, os.W_OK)}
    print({(0,): "allowed", (errno.EPERM,): "denied"}.get(tuple(refused), refused))
"""


def make_node(path, node):
    os.mknod(path, {"c": stat.S_IFCHR, "b": stat.S_IFBLK}[node.type], os.makedev(node.major, node.minor))
    os.chmod(path, 0o666)
    return path


class Hierarchy:
    """Makes groups below this process's own, and asks what a process in one may use."""

    def __init__(self, version, folder, cleanup):
        own = agent_cgroups._own_groups(Path("/proc/self")).get({1: "devices", 2: ""}[version])
        if own is None or not os.access(own, os.W_OK):
            pytest.skip(f"needs cgroups of version {version}")
        self.version, self._folder = version, folder
        self.top = own / f"evenhand-test-{os.getpid()}"
        self.top.mkdir()
        cleanup.callback(remove_cgroups, [str(self.top)])

    def group(self, name, denied):
        group = self.top / name
        group.mkdir()
        deny_devices((str(group), deny_rules(group.parent, denied) if self.version == 1 else deny_program(denied)))
        return group

    def denied_in(self, group, nodes):
        paths = [self._folder / str(node) for node in nodes]
        for path, node in zip(paths, nodes, strict=True):
            if not path.exists():
                make_node(path, node)
        command = ["sh", "-c", f'echo $$ > {group}/cgroup.procs && exec "$@"', "-", sys.executable, "-Sc", PROBE]
        verdicts = subprocess.check_output([*command, *paths], text=True).splitlines()
        assert set(verdicts) <= {"allowed", "denied"}
        return {node for node, verdict in zip(nodes, verdicts, strict=True) if verdict == "denied"}


@pytest.fixture
def node_folder(tmp_path):
    if os.statvfs(tmp_path).f_flag & os.ST_NODEV:
        pytest.skip("needs a temporary folder that is not mounted with nodev")
    return tmp_path


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def hierarchy(request, node_folder):
    with ExitStack() as cleanup:
        yield Hierarchy(request.param, node_folder, cleanup)


only_v1, only_v2 = (pytest.mark.parametrize("hierarchy", [version], indirect=True) for version in (1, 2))


def test_a_node_is_known_by_its_numbers_and_not_its_path(tmp_path):
    (tmp_path / "link").symlink_to("/dev/full")
    (tmp_path / "plain").touch()
    block = Node("b", SPARE_MAJORS[0], 2**20 - 1)
    paths = [tmp_path / "link", make_node(tmp_path / "block", block), tmp_path / "plain", tmp_path / "absent"]
    assert nodes_at(paths) == {FULL, block}


@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_listed_nodes_are_denied(hierarchy, seed):
    minors = (0, 1, *SPARE_MAJORS, 255, 256, 2**19, 2**20 - 1)
    nodes = [Node(kind, major, minor) for kind in "cb" for major in (*SPARE_MAJORS, 2048, 4095) for minor in minors]
    denied = set(random.Random(seed).sample(nodes, len(nodes) // 2))
    assert hierarchy.denied_in(hierarchy.group("task", denied), [*nodes, NULL]) == denied


def test_the_nodes_of_the_largest_agent_can_be_denied(hierarchy):
    # A MIG slice has two nodes of its own.
    denied = [Node("c", SPARE_MAJORS[0], minor) for minor in range(3 * 4096)]
    ends = [denied[0], denied[-1]]
    assert hierarchy.denied_in(hierarchy.group("task", denied), [*ends, NULL]) == set(ends)


def test_the_rules_of_a_container_around_the_task_and_of_one_inside_it_all_hold(hierarchy):
    other = Node("c", SPARE_MAJORS[0], 0)
    hierarchy.group("around", [ZERO])
    task = hierarchy.group("around/task", [FULL])
    inside = hierarchy.group("around/task/inside", [other])
    assert hierarchy.denied_in(task, [NULL, ZERO, FULL, other]) == {ZERO, FULL}
    assert hierarchy.denied_in(inside, [NULL, ZERO, FULL, other]) == {ZERO, FULL, other}


@only_v1
def test_below_a_list_of_allowed_devices_a_denial_works_or_is_refused(hierarchy):
    (hierarchy.top / "devices.deny").write_text("a")
    for rule in ("c *:* m", f"{NULL} rwm", f"{FULL} rwm", f"c {SPARE_MAJORS[0]}:* rw"):
        (hierarchy.top / "devices.allow").write_text(rule)
    assert hierarchy.denied_in(hierarchy.group("task", [FULL]), [NULL, FULL]) == {FULL}
    with pytest.raises(OSError, match=r"allows 'c 60:\* rw', from which cgroup v1 cannot take 'c 60:1'"):
        hierarchy.group("other", [Node("c", SPARE_MAJORS[0], 1)])


@only_v2
def test_a_program_above_is_never_displaced(hierarchy, monkeypatch):
    # Only the devices matter here, and this hierarchy need not have the memory controller.
    monkeypatch.setattr(agent_cgroups.Cgroups, "_memory_settings", lambda *_: [])
    lasting = hierarchy.group("lasting", [ZERO])
    with monkeypatch.context() as patch:
        patch.setattr(devices, "_F_ALLOW_MULTI", 1)  # BPF_F_ALLOW_OVERRIDE
        yielding = hierarchy.group("yielding", [ZERO])
    agent_cgroups.Cgroups(2, lasting, None, lasting).try_one([FULL])
    with pytest.raises(OSError, match="would displace"):
        agent_cgroups.Cgroups(2, yielding, None, yielding).try_one([FULL])
    assert [path for group in (lasting, yielding) for path in group.iterdir() if path.is_dir()] == []


@only_v2
def test_only_the_group_holds_its_program(hierarchy):
    descriptors = os.listdir("/proc/self/fd")
    assert count_programs(str(hierarchy.group("task", [FULL]))) == count_programs(str(hierarchy.top)) + 1
    assert os.listdir("/proc/self/fd") == descriptors
