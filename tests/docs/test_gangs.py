"""The recipes for gangs, from the manual's own text, on two agents."""

import contextlib
import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cli.shell import EVENHAND, Shell
from tests.docs.manual import block, blocks

PAGE = "docs/members/gangs.md"
SUMS = [f"rank {rank} of 4 has the sum 10" for rank in range(4)]
# By a part of its command: the package that it needs, and what it prints.
RECIPES = {
    "echo rank": ("evenhand", [f"rank {rank} of 4 meets at" for rank in range(4)]),
    "job submit": ("evenhand", ["train"]),
    "python train.py": ("torch", SUMS),
    "torchrun": ("torch", SUMS),
    "with_ray.py": ("ray", ["ran on 2 nodes with 4 CPUs in all"]),
}
# Ray listens on every interface, and dials out to learn its own address.
ONLY_LOOPBACK = ("unshare", "--net", "--uts", "sh", "-ec", 'ip link set lo up; hostname localhost; exec "$@"', "sh")
# No other test uses these.
FIRST_PORT = 31300


def has_namespaces():
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run([*ONLY_LOOPBACK, "true"], capture_output=True).returncode == 0


def test_every_command_is_tried():
    assert [block(PAGE, "sh", part) for part in RECIPES] == blocks("sh", "console", page=PAGE)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("part", RECIPES)
def test_a_recipe(part):
    package, expected = RECIPES[part]
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed: run `make install-recipes`")
    if package == "ray" and not has_namespaces():
        pytest.skip("no network namespace can be made here")
    program = (
        *(ONLY_LOOPBACK if package == "ray" else ()),
        sys.executable,
        Path(__file__).with_name("on_two_agents.py"),
    )
    # The path of pytest's folder is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Shell(Path(folder))) as shell:
        shell.env["PATH"] = f"{Path(EVENHAND).parent}:{shell.env['PATH']}"
        for file in blocks("python", page=PAGE):
            (shell.home / re.match(r"# (\S+)", file.text)[1]).write_text(file.text)
        first_port = FIRST_PORT + 10 * list(RECIPES).index(part)
        process = shell.start(block(PAGE, "sh", part).text, first_port, program=program)
        stdout, stderr = process.communicate(timeout=240)
    assert process.returncode == 0, stderr
    assert [line for line in expected if line not in stdout] == [], stdout
