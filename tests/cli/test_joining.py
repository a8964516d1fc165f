"""How an agent finds its cluster."""

import dataclasses
import json
import os
from pathlib import Path

import psutil
import pytest

from evenhand.cli.serve.joining import JoinConfig, JoinFlags, complete_join_config, save_join_config
from evenhand.client import ClientConfig, read_config, write_config
from evenhand.local.config_file import publish_config
from evenhand.model import AgentState, EvenhandError
from tests.cli.shell import EVENHAND, finish
from tests.local.processes import alive
from tests.model.refusals import refusal
from tests.waiting import wait_until

CA, OTHER_CA = (f"sha256:{digit * 64}" for digit in "12")
SAVED = JoinConfig("127.0.0.1:1", "eh1_saved", CA, agent_id="n1")


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("EVENHAND")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def be_a_masters_machine(home, config, agent_token):
    publish_config(home / ".evenhand" / "client.toml", config)
    (home / ".evenhand" / "agent.token").write_text(agent_token)


def test_the_join_command_works_as_typed_and_only_once_needed(shell, held):
    master = shell.master("--dir", "master", "--agent-timeout", 1)
    shell.env["PATH"] += f":{Path(EVENHAND).parent}"
    token = (shell.home / "master" / "agent.token").read_text().strip()
    command = master.greeting[-1].replace("SECRET", token)
    agent = shell.start(f"exec env {command} --dir node --id n1", program=("sh", "-c"))
    joined = shell.home / "node" / "join.json"
    wait_until(joined.exists)
    assert joined.stat().st_mode & 0o777 == 0o600 and json.loads(joined.read_text())["token"] == token

    shell.env["EVENHAND_CONFIG"] = str(shell.home / "master" / "client.toml")
    run = shell.start("run", *held.argv)
    processes = held.wait_started()
    for process in psutil.Process(agent.pid).children(recursive=True):
        if process.pid in (processes[0].pid, processes[0].ppid()):
            assert token not in str(process.environ())
    assert token not in str(psutil.Process(agent.pid).cmdline())
    agent.terminate()
    result = finish(agent)
    assert result.returncode == 0 and "Its tasks keep running" in result.stderr
    wait_until(lambda: shell.ask(lambda operator: operator.list_agents())[0].state is AgentState.UNREACHABLE)
    assert "unreachable" in shell.output("agent", "list").split() and alive(processes)
    assert "unreachable" in shell.output("task", "list").split()

    del shell.env["EVENHAND_CONFIG"]
    assert shell.agent("--dir", "node").greeting[0].startswith("Agent n1 ")
    held.close()
    assert (finish(run).returncode, held.starts) == (7, 1)


def test_an_agent_takes_the_token_beside_its_master_which_says_whom_it_awaits(shell):
    master = shell.master()
    token = (shell.home / ".evenhand" / "agent.token").read_text().strip()
    shell.ask(lambda operator: operator.set_role("eng", limit="cpus:1"))
    agent = shell.agent()
    assert json.loads((shell.home / ".evenhand" / "agent" / "join.json").read_text())["token"] == token
    for process in (agent, master):
        process.terminate()
        finish(process)

    shell.master()
    assert "awaited" in shell.output("agent", "list").split()
    assert "roles under a limit are on hold" in shell.run("role", "list").stderr
    assert [role["agents_awaited"] for role in shell.json("role", "list")] == [True]


def test_a_master_that_others_are_told_of_has_tls_and_spares_a_users_config(shell):
    write_config(shell.config_path, ClientConfig("127.0.0.1:1"))
    master = shell.master("--masters", "a.invalid,b.invalid:6")
    assert "--master a.invalid:5050,b.invalid:6 --ca-fingerprint sha256:" in master.greeting[-1]
    assert "left alone" in str(master.greeting) and read_config(shell.config_path) == ClientConfig("127.0.0.1:1")

    at = ("--master", master.greeting[0].split()[-1])
    assert "there is no token" in shell.error("role", "list", *at, status=1)
    assert "https://" in str(master.greeting)
    agent = ("serve", "agent", *at, "--token-file", ".evenhand/agent.token")
    assert "needs TLS: add --ca-fingerprint" in shell.error(*agent, "--insecure", status=1, own_process=False)
    result = shell.run(*agent, "--ca-fingerprint", CA, own_process=False)
    assert result.returncode == 1 and "check the address and the fingerprint" in result.stderr
    assert not (shell.home / ".evenhand" / "agent" / "join.json").exists()


def test_given_values_win_over_saved_ones(home):
    save_join_config(SAVED, home)
    be_a_masters_machine(home, ClientConfig("127.0.0.1:9", "eh1_admin"), "eh1_agent")
    assert complete_join_config(JoinConfig(), home) == SAVED
    for given in ({"master": "127.0.0.1:2"}, {"token": "eh1_new"}, {"ca_fingerprint": OTHER_CA}, {"agent_id": "n2"}):
        assert complete_join_config(JoinConfig(**given), home) == dataclasses.replace(SAVED, **given)
    assert complete_join_config(JoinConfig(insecure=True), home).ca_fingerprint == ""


def test_an_agent_follows_the_master_on_its_own_machine(home):
    be_a_masters_machine(home, ClientConfig("127.0.0.1:1", "eh1_admin"), "eh1_agent")
    save_join_config(complete_join_config(JoinConfig(), home), home)
    be_a_masters_machine(home, ClientConfig("127.0.0.1:2", "eh1_admin"), "eh1_renewed")
    assert complete_join_config(JoinConfig(), home).config == ClientConfig("127.0.0.1:2", "eh1_renewed")


@pytest.mark.parametrize("own", [{"ca_fingerprint": CA}, {"insecure": True}, {}])
@pytest.mark.parametrize("given", [{"ca_fingerprint": OTHER_CA}, {"insecure": True}])
def test_this_machines_tokens_go_to_no_other_master(home, own, given):
    be_a_masters_machine(home, ClientConfig("127.0.0.1:1", "eh1_admin", **own), "eh1_agent")
    assert "there is no token" in refusal_of(JoinConfig("127.0.0.1:2", **given), home)


def refusal_of(given, folder):
    with pytest.raises(EvenhandError) as caught:
        complete_join_config(given, folder)
    return str(caught.value)


def test_what_is_missing_or_unreadable_is_named(home):
    assert "join command" in refusal_of(JoinConfig(), home)
    assert refusal(JoinFlags(token_file=home / "absent").read).field == "--token-file"
    assert refusal(JoinFlags(ca_fingerprint=CA, insecure=True).read).field == "--insecure"
    for text, hint in [('{"version": 1}', "delete it"), ('{"version": 2}', "upgrade Evenhand")]:
        (home / "join.json").write_text(text)
        assert hint in refusal_of(SAVED, home)


def test_a_saved_token_goes_to_a_new_address_or_a_new_ca_but_not_to_both():
    saved = JoinConfig("a.invalid:1", "eh1_saved", CA)
    given = [
        JoinConfig("b.invalid:1"),
        JoinConfig(ca_fingerprint=OTHER_CA),
        JoinConfig("b.invalid:1", ca_fingerprint=OTHER_CA),
    ]
    assert [each.over(saved).token for each in given] == ["eh1_saved", "eh1_saved", ""]
    assert JoinConfig("b.invalid:1", insecure=True).over(JoinConfig("a.invalid:1", "eh1_saved")).token == ""


def test_a_new_address_with_a_new_token_is_not_held_to_the_saved_fingerprint():
    assert JoinConfig("b.invalid:1", "eh1_new").over(SAVED).config == ClientConfig("b.invalid:1", "eh1_new")
