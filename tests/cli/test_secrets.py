"""Who gets to see a token or a sign-in link: no log, no user's task, and no server on a stopped master's port."""

import contextlib
import json
import os
import pwd
import re
import sys
import sysconfig
import tempfile
import urllib.request
from pathlib import Path

import pytest

from benchmarks.servers import reserved_port
from evenhand.client import ClientConfig, write_config
from evenhand.model import Principal, TokenKind
from tests.cli.shell import Shell, finish
from tests.cli.terminal import Terminal
from tests.impostor import impostor_at
from tests.local.processes import alive
from tests.waiting import wait_until

SECRET = re.compile(r"eh[1st]_\w|#code=")
MAIN = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r}); from evenhand.cli import main; main()"


def stop(process):
    process.terminate()
    result = finish(process)
    assert result.returncode == 0, result.stderr
    return "\n".join([*process.greeting, result.stdout, result.stderr])


def signed_in_as(link):
    url, _, code = link.strip().partition("/#code=")
    fetch, headers = urllib.request.build_opener(urllib.request.ProxyHandler({})).open, {}
    headers["Content-Type"] = "application/json"
    answer = fetch(urllib.request.Request(f"{url}/api/session", json.dumps({"code": code}).encode(), headers))
    headers["Authorization"] = f"Bearer {json.load(answer)['session']}"
    return json.load(fetch(urllib.request.Request(f"{url}/api/session", headers=headers)))["name"]


@pytest.mark.parametrize("tls", [False, True])
def test_whoever_takes_the_port_of_a_master_that_is_down_gets_no_token_and_stops_nothing(shell, held, tls):
    with reserved_port() as port:
        address = f"127.0.0.1:{port}"
        master = shell.master("--port", port)
        jobs, agent = shell.jobs(), shell.agent("--id", "pinned", "--resources", "cpus:1")
        # As 0.1.0 left them: tokens, and no fingerprint.
        joining = ("--master", address, "--token-file", ".evenhand/agent.token")
        write_config(shell.home / "old.toml", ClientConfig(address, (shell.home / ".evenhand/admin.token").read_text()))
        shell.env["EVENHAND_CONFIG"] = str(shell.home / "old.toml")
        old = shell.agent(*joining, "--dir", "old", "--id", "old", "--resources", "cpus:1")
        assert json.loads((shell.home / "old" / "join.json").read_text())["ca_fingerprint"] == ""
        run = shell.start("run", "--where", "id=old", *held.argv)
        processes = held.wait_started()

        master.kill()
        master.wait()
        with impostor_at(address, tls=tls) as impostor:
            stop(old), stop(agent)
            old, agent = shell.start("serve", "agent", "--dir", "old"), shell.start("serve", "agent")
            for each in (old, agent):
                assert any("keeps trying to connect" in line for line in each.stderr)
            assert address in shell.error("role", "list", status=1)
            del shell.env["EVENHAND_CONFIG"]
            assert address in shell.error("job", "list", status=1)
            stop(jobs)
            jobs = shell.start("serve", "jobs")
            assert "waiting for it" in jobs.stderr.readline()
        assert bool(impostor.heard) is tls and not SECRET.search(str(impostor.heard))
        assert [each.poll() for each in (old, agent, jobs, run)] == [None] * 4 and alive(processes)

        shell.master("--port", port)
        wait_until(lambda: [each["connected"] for each in shell.json("agent", "list")] == [True, True])
        held.close()
        assert (finish(run).returncode, held.starts) == (7, 1)


def test_an_agent_that_has_never_joined_says_at_once_that_its_token_is_wrong(shell):
    at = ("--master", shell.master("--dir", "master").greeting[0].split()[-1])
    shell.env["EVENHAND_TOKEN"] = "eh1_wrong"
    assert "wrong or was revoked" in shell.error("serve", "agent", *at, status=1, own_process=False)


def test_a_token_and_an_address_reach_another_cluster_than_the_config_files(shell):
    shell.master()
    at = ("--master", shell.master("--dir", "other").greeting[0].split()[-1])
    assert "check the address" in shell.error("token", "whoami", *at, status=1)
    shell.env["EVENHAND_TOKEN"] = (shell.home / "other" / "agent.token").read_text()
    assert shell.json("token", "whoami", *at)["name"] == "agent"
    shell.agent(*at)


def test_only_insecure_goes_without_tls_and_its_configs_say_so(shell):
    up = shell.up("--insecure")
    assert "insecure = true" in shell.config_path.read_text() and "fingerprint" not in shell.config_path.read_text()
    assert "--insecure" in shell.json("token", "create", "node", "--kind", "agent")["join_command"]
    shell.env["EVENHAND_INSECURE"] = "0"
    assert "runs with --insecure" in shell.error("role", "list", status=1)
    assert "warning: without TLS" in stop(up)

    shell.up()
    shell.env["EVENHAND_INSECURE"] = "1"
    address = re.search(r"127\.0\.0\.1:\d+", shell.config_path.read_text())[0]
    write_config(shell.config_path, ClientConfig(address, "eh1_some"))
    assert "needs TLS: take `insecure` out" in shell.error("role", "list", status=1)


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_no_secret_is_written_to_a_pipe_not_even_at_the_first_start(shell, log_format):
    flags = ("--log-format", log_format)
    master, jobs, agent = shell.master(*flags), shell.jobs(*flags), shell.agent(*flags)
    shell.output("dashboard")
    outputs = [stop(each) for each in (agent, jobs, master, shell.up("--dir", "up", *flags, jobs=True))]
    assert not SECRET.search("\n".join(outputs))
    assert "agent.token" in outputs[2] and all("`evenhand dashboard`" in output for output in outputs[2:])


def test_a_terminal_is_shown_the_link_and_the_join_command(shell):
    with Terminal(shell) as terminal:
        terminal.start("serve", "master", "--port", 0, "--dir", "master")
        terminal.start("up", "--port", 0, "--no-jobs")
        wait_until(lambda: "serve agent" in terminal.output and "Ctrl-C" in terminal.output)
        assert [signed_in_as(link) for link in re.findall(r"http://\S+#code=\S+", terminal.output)] == ["admin"] * 2
        assert f"EVENHAND_TOKEN={(shell.home / 'master' / 'agent.token').read_text().strip()} " in terminal.output


def test_dashboard_prints_a_link_for_the_callers_own_token(shell):
    master = shell.master()
    assert signed_in_as(shell.output("dashboard")) == "admin"
    shell.env["EVENHAND_TOKEN"] = shell.ask(lambda operator: operator.create_token(Principal("v", TokenKind.READ_ONLY)))
    assert signed_in_as(shell.output("dashboard")) == "v"
    shell.env["EVENHAND_TOKEN"] = (shell.home / ".evenhand" / "agent.token").read_text()
    assert "is of the kind agent" in shell.error("dashboard", status=1)

    del shell.env["EVENHAND_TOKEN"]
    stop(master)
    shell.master("--no-http")
    assert "--no-http" in shell.error("dashboard", status=1)


@pytest.fixture
def ordinary():
    """A shell, a Unix user who is not root, and the program that runs `evenhand` as that user."""
    user = pwd.getpwuid(os.geteuid()) if os.geteuid() else pwd.getpwnam("nobody")
    becoming = () if os.geteuid() else ("setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--clear-groups")
    with tempfile.TemporaryDirectory(dir="/tmp") as home, contextlib.closing(Shell(Path(home))) as shell:
        os.chown(home, user.pw_uid, -1)
        # This Python may lie in root's home. After `env`, nothing is left of root's right to enter that.
        for python in (sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}"):
            program = (*becoming, "env", python, "-S", "-c", MAIN)
            if shell.run("--version", program=program).returncode == 0:
                break
        else:
            pytest.skip(f"{user.pw_name} can run no Python that has Evenhand")
        yield shell, user.pw_name, program


@pytest.mark.parametrize("command", ["up", "agent"])
def test_under_an_agent_that_is_not_root_no_users_task_reads_the_admins_token_unless_allowed(ordinary, command):
    shell, unix_user, program = ordinary
    if command == "agent":
        shell.master(program=program)
    start, file = getattr(shell, command), shell.home / ".evenhand" / "admin.token"

    def reading_the_token(*flags):
        server = start("--resources", "cpus:1", *flags, program=program)
        holder = Principal("ann", roles=["eng"], user=unix_user)
        shell.env["EVENHAND_TOKEN"] = shell.ask(lambda operator: operator.create_token(holder, replace=True))
        result = shell.run("run", "--role", "eng", "--", "cat", file)
        del shell.env["EVENHAND_TOKEN"]
        assert shell.output("run", "--", "id", "-un") == f"{unix_user}\n"
        stop(server)
        return result

    refused = reading_the_token()
    assert (refused.returncode, refused.stdout) == (126, "") and "--share-account" in refused.stderr
    assert reading_the_token("--share-account").stdout == reading_the_token().stdout == file.read_text()
    assert reading_the_token("--no-share-account").stdout == ""


def test_work_goes_past_an_agent_that_refuses_its_user(ordinary):
    shell, unix_user, program = ordinary
    shell.up("--resources", "cpus:1", "--share-account", program=program, jobs=True)
    shell.agent("--resources", "cpus:8", "--id", "closed", "--dir", "closed", program=program)
    shell.env["EVENHAND_TOKEN"] = shell.ask(
        lambda operator: operator.create_token(Principal("ann", roles=["eng"], user=unix_user))
    )
    assert shell.output("run", "--count", 3, "--", "echo", "hi") == "hi\n" * 3
    assert shell.run("job", "submit", "--count", 3, "--wait-until", "finished", "--", "true").returncode == 0
    del shell.env["EVENHAND_TOKEN"]
    tasks = shell.ask(lambda operator: operator.list_tasks(include_ended=True))
    assert {task.framework_name for task in tasks if task.update.agent_id == "closed"} == {"run-echo", "jobs"}
