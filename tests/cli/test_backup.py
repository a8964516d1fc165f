"""`backup` and `restore`."""

import itertools

from evenhand.client import read_config
from evenhand.model import Principal, TokenKind
from evenhand.store.backup import read_backup, write_backup
from tests.cli.shell import finish
from tests.etcd_server import EtcdServer, free_ports
from tests.local.processes import alive


def test_a_cluster_moves_from_sqlite_to_etcd_with_a_task_running(shell, held):
    ports = free_ports(2)
    masters = ",".join(f"127.0.0.1:{port}" for port in ports)
    flags = ("--tls", "--masters", masters)
    old = shell.master(*flags, "--port", ports[0])
    assert read_config(shell.config_path).master == masters
    shell.agent("--resources", "cpus:1")
    shell.ask(lambda operator: operator.set_role("eng", weight=3))
    token = shell.ask(lambda operator: operator.create_token(Principal("viewer", TokenKind.READ_ONLY)))
    run = shell.start("run", "--role", "eng", *held.argv)
    processes = held.wait_started()
    old.terminate()
    finish(old)
    assert "1 role, 3 tokens, 1 framework, 1 agent" in shell.output("backup", "state", "--dir", ".evenhand")

    with EtcdServer() as etcd:
        store = ("--store", etcd.url())
        assert "holds no cluster" in shell.error("backup", "empty", *store, status=1)
        assert f"serve master --store {etcd.url()}" in shell.output("restore", "state", *store)
        leader = shell.master(*flags, *store, "--port", ports[0])
        assert any("It leads" in line for line in itertools.chain(leader.greeting, leader.stdout))
        standby = shell.master(*flags, *store, "--port", ports[1], "--dir", "second")
        assert "standby" in standby.greeting[1]
        assert "no admin token" in standby.greeting[2] and not (shell.home / "second" / "client.toml").exists()
        assert "stop all its masters" in shell.error("restore", "state", *store, "--force", status=1)
        leader.terminate()
        assert standby.stdout.readline() == "It leads the cluster now.\n"

        shell.env["EVENHAND_TOKEN"] = token
        (role,) = shell.json("role", "list")
        assert (role["name"], role["weight"]) == ("eng", 3) and alive(processes)
        held.close()
        result = finish(run)
        assert (result.returncode, result.stdout, held.starts) == (7, "done\n", 1)
        shell.close()
    assert not (shell.home / "empty").exists()


def test_nothing_is_overwritten_unasked_or_under_a_running_master(user):
    file = user.home / "state"
    user.output("backup", file)
    assert "token/admin" in read_backup(file) and file.stat().st_mode & 0o777 == 0o600
    assert "--force" in user.error("backup", file, status=1)
    assert "another master" in user.error("restore", file, "--dir", user.config_path.parent, "--force", status=1)
    assert "copy admin.token" in user.output("restore", file, "--dir", "new")
    assert "--force" in user.error("restore", file, "--dir", "new", status=1)

    write_backup(file, read_backup(file) | {"role/eng": b"{"}, replace=True)
    assert "'role/eng' is damaged" in user.error("restore", file, "--dir", "untouched")
    assert "holds no cluster" in user.error("backup", "empty", "--dir", "untouched", status=1)
    assert not (user.home / "untouched").exists() and not (user.home / "empty").exists()


def test_a_damaged_store_stops_the_master_and_is_left_alone(shell):
    (shell.home / "state.db").write_text("damaged")
    assert "evenhand restore" in shell.error("serve", "master", "--port", 0, "--dir", shell.home)
    assert (shell.home / "state.db").read_text() == "damaged"
