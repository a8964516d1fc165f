"""`why` and `events`."""

import asyncio
import contextlib
import json
import re
import shlex
import signal

from evenhand.client import Framework, read_config
from evenhand.local.background import in_background
from evenhand.model import Demand, Resources
from tests.cli.shell import finish
from tests.cli.terminal import Terminal

HOSTILE = "\x1b[2J[red]no\n"


@contextlib.asynccontextmanager
async def choosy_framework(master):
    async with Framework("[bold]choosy", master=master) as framework:
        await framework.request([Demand("all", Resources.of(cpus=4), 2), Demand("huge", Resources.of(cpus=9), 1)])
        for _ in ("agent-1", "agent-2"):
            await framework.decline(await asyncio.wait_for(anext(framework), 30), refuse_seconds=600, reason=HOSTILE)
        yield


def test_the_remedy_that_run_and_why_give_works_as_pasted(user):
    user.ask(lambda operator: operator.set_role("eng", limit="cpus:1;mem:1Gi"))
    run = user.start("run", "--role", "eng/web", "--name", "build", "--cpus", 2, "echo", "started")
    notice = run.stderr.readline()
    assert notice.startswith("evenhand run: Waiting for 2 cpus and 1Gi mem: role eng is limited to 1 cpu")

    (explanation,) = user.json("why", "build")
    (waiting,) = explanation["waiting"]
    assert (explanation["kind"], waiting["demand"]["shape"]) == ("framework", {"cpus": 2, "mem": 1024})
    assert {"kind": "limit", "role": "eng", "needed": 2, "bound": 1}.items() <= waiting["reasons"][0].items()

    _, _, headline, _, command, agent_counts = user.output("why").splitlines()
    assert re.fullmatch(r"'build' in role eng/web has waited \d+s for 1 task of 2 cpus and 1Gi mem", headline)
    assert agent_counts == "  Of 2 agents: 2 with room" and notice.endswith(f": {command.strip()}\n")
    user.output(*shlex.split(command)[1:])
    result = finish(run)
    assert (result.returncode, result.stdout, result.stderr) == (0, "started\n", "")
    assert user.output("why", "eng", "--kind", "role").endswith(" Nothing is waiting.\n")


def test_why_counts_the_agents_whose_gpus_are_out_of_service(user):
    user.output("agent", "disable-gpu", "agent-2", "1")
    try:
        run = user.start("run", "--where", "id=agent-2", "--gpus", 1, "true")
        run.stderr.readline()
        assert "1 with GPUs out of service" in user.output("why")
    finally:
        user.output("agent", "enable-gpu", "agent-2", "1")
    assert finish(run).returncode == 0


def test_why_fits_a_terminal_and_shows_what_users_wrote_as_text(user):
    with in_background(choosy_framework(read_config(user.config_path))), Terminal(user, columns=60) as terminal:
        assert finish(terminal.start("why", "[bold]choosy")).returncode == 0
        text, limited = terminal.output, user.output("why", "--max-entries", 1)
    assert "\x1b" not in text and max(map(len, text.splitlines())) <= 60
    assert "'[bold]choosy' in role * " in text and r"declined because: \x1b[2J[red]no\n" in text
    assert "Of 2 agents: 2 declined" in text and "which lacks 5 cpus" in text
    assert "1 more entry waits" in limited and "1 more" not in text

    (line,) = user.output("events", "[bold]choosy", "--kind", "offer.declined", "--tail", 1).splitlines()
    assert line.split()[1] == "offer.declined" and r"'\x1b[2J[red]no\n' (2 times since " in line


def test_events_are_followed_and_resumed(user):
    user.ask(lambda operator: operator.set_role("watched", weight=2))
    follower = user.start("events", "watched", "-f", "--json")
    first = json.loads(follower.stdout.readline())
    user.ask(lambda operator: operator.set_role("watched", limit="cpus:3"))
    second = json.loads(follower.stdout.readline())
    follower.send_signal(signal.SIGINT)
    result = finish(follower)
    assert (result.returncode, result.stderr) == (130, "")
    assert (second["kind"], second["actor"], second["details"]["limit_after"]) == ("role.changed", "admin", "cpus:3")
    assert [event["id"] for event in user.json("events", "watched", "--cursor", first["cursor"])] == [second["id"]]

    marker, *lines = user.output("events", "watched", "--cursor", "earlier-1").splitlines()
    assert marker.startswith("--- the master has restarted") and len(lines) == 2


def test_bad_flags_are_refused_by_name(user):
    assert "--kind: 'task.lost'" in user.error("events", "--kind", "task.lost")
    assert "--tail: " in user.error("events", "--tail", 0, "--all")
