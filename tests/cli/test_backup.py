"""`backup` and `restore`."""

import contextlib
import itertools
import shutil
import signal

from evenhand.client import read_config
from evenhand.model import EvenhandError, Principal, TokenKind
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
    assert "evenhand restore" in shell.error("serve", "master", "--port", 0, "--dir", shell.home, own_process=False)
    assert (shell.home / "state.db").read_text() == "damaged"


def stop(process):
    process.send_signal(signal.SIGINT)
    finish(process)


def queue(shell, name):
    assert shell.run("job", "submit", "--name", name, "--cpus", 999, "true").returncode == 0


def jobs_of(shell):
    return [job["name"] for job in shell.json("job", "list")]


def make_token(shell, name):
    return shell.ask(lambda operator: operator.create_token(Principal(name, TokenKind.READ_ONLY), replace=True))


def is_live(shell, token):
    async def ask(operator):
        with contextlib.suppress(EvenhandError):
            return await operator.authenticate(token)

    return bool(shell.ask(ask))


def test_one_backup_brings_back_the_jobs_but_no_revoked_token(shell):
    up = shell.up(jobs=True)
    queue(shell, "saved")
    revoked, replaced = make_token(shell, "ann"), make_token(shell, "bob")
    assert "and 1 job in live" in shell.output("backup", "live")
    queue(shell, "undone")
    shell.output("job", "kill", "saved")
    shell.ask(lambda operator: operator.revoke_token("ann"))
    newer, later = make_token(shell, "bob"), make_token(shell, "cat")
    stop(up)
    assert "and 2 jobs in stopped" in shell.output("backup", "stopped", "--dir", ".evenhand")

    for is_first in (True, False):
        said = shell.output("restore", "live", "--dir", ".evenhand", "--force")
        assert ("will be killed: admin/undone@2." in said) == ("stood then: admin/saved@1." in said) == is_first
        assert f"Restored 1 job into {shell.home}/.evenhand/jobs" in said and "cannot be known" not in said
        assert all(each in said for each in ("stay so: ann.", "new value and rights: bob.", "are kept: cat."))
    up = shell.up(jobs=True)
    assert jobs_of(shell) == ["saved"]
    assert [is_live(shell, each) for each in (revoked, replaced, newer, later)] == [False, False, True, True]
    queue(shell, "next")
    assert shell.json("job", "status", "next")["number"] == 3
    stop(up)

    shutil.rmtree(shell.home / ".evenhand")
    said = shell.output("restore", "stopped", "--dir", ".evenhand")
    assert "cannot be known" in said and "should not be: admin, agent, bob, cat, jobs." in said
    shell.up(jobs=True)
    assert jobs_of(shell) == ["saved", "undone"]


def test_jobs_in_a_store_of_their_own_are_never_left_out_unasked(shell):
    master, own = shell.master(), ("--dir", "own")
    server = shell.jobs(*own)
    queue(shell, "saved")
    assert "and 1 job" in shell.output("backup", "whole")
    assert "--jobs-dir" in shell.error("backup", "less", "--dir", ".evenhand", status=1)
    stop(master)

    before = (shell.home / ".evenhand/state.db").read_bytes()
    both = ("restore", "whole", "--dir", ".evenhand", "--jobs-dir", "own", "--force")
    assert "another process is using" in shell.error(*both, status=1)
    assert (shell.home / ".evenhand/state.db").read_bytes() == before
    with EtcdServer() as etcd:
        stores = ("--store", etcd.url(), "--jobs-store", etcd.url("jobs"))
        assert "holds jobs too" in shell.error("restore", "whole", *stores[:2])
        shell.output("restore", "whole", *stores)
        assert "and 1 job" in shell.output("backup", "again", *stores)
    assert "The jobs were not restored" in shell.output("restore", "whole", "--dir", "a", "--no-jobs")
    assert "master's state was not restored" in shell.output("restore", "whole", "--jobs-dir", "b")
    assert not (shell.home / "a/jobs").exists()
    stop(server)

    # This puts a copy beside the master's state, which the jobs framework goes on without.
    shell.output("restore", "whole", "--dir", ".evenhand", "--force")
    shell.master()
    server = shell.jobs(*own)
    queue(shell, "later")
    assert "--jobs-dir" in shell.error("backup", "less", "--dir", ".evenhand", status=1)
    stop(server)
    assert "is away" in shell.error("backup", "less", status=1)
    assert not (shell.home / "less").exists()
    assert "Jobs are not in it" in shell.output("backup", "less", "--no-jobs")
    assert "holds no jobs" in shell.error("restore", "less", "--dir", "c", "--jobs-dir", "d")
    assert "and 2 jobs" in shell.output("backup", "whole", "--force", "--dir", ".evenhand", "--jobs-dir", "own")

    write_backup(shell.home / "whole", read_backup(shell.home / "whole") | {"jobs/job/1": b"{"}, replace=True)
    assert "'job/1' cannot be read" in shell.error("restore", "whole", "--dir", "c")
    assert not (shell.home / "c").exists()
