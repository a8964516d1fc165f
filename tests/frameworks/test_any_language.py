"""The program in docs/framework-authors/any-language.md, on stubs that are made afresh and without the SDK."""

import asyncio
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from evenhand.client import Operator
from evenhand.local import LocalCluster
from evenhand.wire.tls import checked_fingerprint

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/framework-authors/any-language.md"


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
async def test_the_documented_exchange_needs_only_generated_stubs(tmp_path):
    pytest.importorskip("grpc_tools", reason="grpcio-tools is not installed")
    out, packages = tmp_path / "out", tmp_path / "packages"
    out.mkdir()
    packages.mkdir()
    generate = shlex.split(block("sh").replace("\\\n", ""))
    subprocess.run([sys.executable, *(word.replace("OUT", str(out)) for word in generate[1:])], cwd=ROOT, check=True)
    (out / "bare.py").write_text(block("python"))
    for name in ("grpc", "google", "typing_extensions.py"):
        (packages / name).symlink_to(Path(sysconfig.get_path("platlib"), name))

    def python(*arguments, **env):
        # Without site-packages, only the stubs and the three links can be imported.
        argv, env = [sys.executable, "-S", *arguments], {"PYTHONPATH": str(packages), **env}
        return asyncio.to_thread(subprocess.run, argv, cwd=out, env=env, capture_output=True, text=True, timeout=60)

    assert "No module named 'evenhand.client'" in (await python("-c", "import evenhand.client")).stderr
    async with LocalCluster(resources="cpus:1;mem:128") as cluster, Operator(cluster.config) as operator:
        recipe = re.search(
            r"openssl s_client.*?\n(?=```)", (ROOT / "docs/operators/security.md").read_text(), re.DOTALL
        )[0]
        recipe = recipe.replace("HOST:5050", cluster.address)
        shown = await asyncio.to_thread(subprocess.check_output, recipe, shell=True, cwd=out, text=True, timeout=60)
        assert checked_fingerprint(shown) == cluster.config.ca_fingerprint
        command = f"echo $EVENHAND_RESOURCES > {tmp_path}/ran"
        done = await python("bare.py", cluster.address, command, EVENHAND_TOKEN=cluster.config.token)
        assert (done.returncode, done.stderr) == (0, "")
        lines = [line for line in done.stdout.splitlines() if not line.startswith("Waiting")]
        assert lines[0].startswith("subscribed as ")
        assert lines[1:] == ["offered room on agent-1", "RUNNING", "FINISHED"]
        assert (tmp_path / "ran").read_text() == "cpus:0.5;mem:64\n"
        assert await operator.list_frameworks() == []
