"""What goes wrong with a machine costs a batch job no retry and no output, as seen from the command line."""

import asyncio
import contextlib
import secrets
import signal
from pathlib import Path

import psutil
import pytest

from evenhand.cli.jobs.logs import read_output
from evenhand.client import Operator, logs, read_config
from evenhand.frameworks.jobs import Jobs
from evenhand.model import LogStream
from tests.cli.shell import EVENHAND, Shell
from tests.cli.test_http_port import reserved_port
from tests.client.rig import wait_for_file
from tests.disks import fill, small_disk
from tests.waiting import eventually, wait_until

pytestmark = pytest.mark.timeout(300)


class Site(Shell):
    """A master, the jobs framework and any agents, each a process."""

    def start_master(self):
        self.master_process = self.master("--port", self.port, "--no-http")

    def add_agent(self, name, *flags):
        return self.agent("--dir", self.home / name, "--id", name, "--resources", "cpus:2;mem:1024", *flags)

    def submit(self, name, script, *flags):
        assert self.run("job", "submit", "--name", name, *flags, "sh", "-c", script).returncode == 0

    def ended(self, name):
        return wait_until(lambda: (job := self.json("job", "status", name))["ended_at"] and job)

    def printed_bytes(self, *arguments):
        result = self.run("-c", '"$0" "$@" | wc -c', EVENHAND, *arguments, program=("bash", "-o", "pipefail"))
        return result.returncode, int(result.stdout), result.stderr


@pytest.fixture
def site(tmp_path):
    with reserved_port() as port, contextlib.closing(Site(tmp_path)) as site:
        site.port = port
        site.start_master()
        site.jobs()
        yield site


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "small", "size=32m") as folder:
        yield folder


@pytest.fixture
def pids_group():
    top = next((each for each in map(Path, ["/sys/fs/cgroup/pids", "/sys/fs/cgroup"]) if each.is_dir()), Path())
    group = top / f"test-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            group.mkdir()
            cleanup.callback(group.rmdir)
        if not (group / "pids.max").exists():
            pytest.skip("no cgroup with a limit on processes can be made here")
        yield group


def test_an_agent_with_no_process_ids_left_fails_no_task_and_recovers(pids_group, site):
    agent = site.add_agent("short", "--isolation", "none")
    (pids_group / "cgroup.procs").write_text(str(agent.pid))
    site.submit("first", "true", "--count", 4)
    assert site.ended("first")["finished"] == 4
    (pids_group / "pids.max").write_text("1")
    site.submit("work", "true", "--count", 10)
    wait_until(lambda: site.json("agent", "list")[0]["state"] == "sick")
    (pids_group / "pids.max").write_text("max")
    assert site.ended("work")["finished"] == 10 and agent.poll() is None


def test_a_job_is_not_left_to_think_that_it_gets_piped_input(site):
    (site.home / "input").write_text("1\n")
    with (site.home / "input").open() as file:
        assert "gets no standard input" in site.run("job", "submit", "wc", stdin=file).stderr
    assert "input" not in site.run("job", "submit", "wc").stderr


def test_an_agent_with_a_full_disk_fails_no_task_and_says_why(disk, site):
    site.add_agent("small")
    site.add_agent("sound")
    site.submit("early", f"{wait_for_file(site.home / 'go')}; echo $EVENHAND_AGENT_ID", "--count", 40)
    wait_until(lambda: len(site.ask(Operator.list_tasks)) == 4)
    filler = fill(disk, 0.97)
    (site.home / "go").touch()
    assert site.ended("early")["finished"] == 40

    site.submit("there", "true", "--where", "id=small")
    assert [(each["id"], each["state"]) for each in site.json("agent", "list")] == [
        ("small", "sick"),
        ("sound", "active"),
    ]
    for command in (["agent", "list"], ["why", "small"], ["why", "there"], ["events", "small"]):
        wait_until(lambda command=command: "is nearly full" in site.output(*command))
    filler.unlink()
    assert site.ended("there")["state"] == "finished"


def test_an_orderly_reboot_runs_batch_work_again(site):
    agent = site.add_agent("node")
    site.submit(
        "work",
        f"[ $EVENHAND_TASK_ATTEMPT = 2 ] || {{ touch {site.home}/$EVENHAND_TASK_INDEX; sleep 600; }}",
        "--count",
        2,
    )
    wait_until(lambda: (site.home / "0").exists() and (site.home / "1").exists())
    everything = psutil.Process(agent.pid).children(recursive=True)
    for process in [*reversed(everything), agent]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    agent.wait()
    site.add_agent("node")
    assert site.ended("work")["state"] == "finished"


def test_logs_are_whole_or_fail_and_outlast_the_master(disk, site):
    site.add_agent("small")
    site.add_agent("sound")
    site.submit("large", "head -c 120M /dev/zero", "--where", "id=sound")
    site.submit("flood", "head -c 40M /dev/zero", "--where", "id=small")
    [large], [flood] = (site.ended(name)["instances"] for name in ("large", "flood"))
    site.master_process.kill()
    site.master_process.wait()
    site.start_master()
    wait_until(lambda: not site.ask(Operator.cluster).awaited_agents)

    for command in (["job", "logs", "large"], ["task", "logs", large["launch_id"]], ["task", "logs", large["task_id"]]):
        assert site.printed_bytes(*command) == (0, 120 * 2**20, "")
    for command in (["job", "logs", "flood"], ["task", "logs", "--follow", flood["launch_id"]]):
        status, count, complaint = site.printed_bytes(*command)
        assert status == 1 and f"error: {40 * 2**20 - count:,} bytes of the task's output are gone" in complaint


async def test_following_a_jobs_output_goes_on_after_a_long_outage(site, monkeypatch):
    monkeypatch.setattr(logs, "_OUTAGE_SECONDS", 0)
    setbacks, pause_or_raise = [], logs.Outage.pause_or_raise
    monkeypatch.setattr(logs.Outage, "pause_or_raise", lambda *call: setbacks.append(call) or pause_or_raise(*call))
    site.add_agent("node")
    site.submit("talk", f"echo before; {wait_for_file(site.home / 'go')}; echo after")
    config = read_config(site.config_path)
    async with Jobs(config) as jobs, Operator(config) as operator:
        chunks = read_output(jobs, operator, "talk", None, LogStream.STDOUT, follow=True)
        assert await anext(chunks) == b"before\n"
        rest = asyncio.ensure_future(anext(chunks))
        site.master_process.send_signal(signal.SIGKILL)
        await eventually(lambda: setbacks)
        (site.home / "go").touch()
        await asyncio.to_thread(site.start_master)
        assert [await rest, *[chunk async for chunk in chunks]] == [b"after\n"]
