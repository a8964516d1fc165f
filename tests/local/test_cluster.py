import asyncio
import contextlib
import http.client
import shutil
import socket
import tempfile
import threading

import psutil
import pytest

from evenhand.client import Framework, Operator, read_config
from evenhand.local import LocalCluster
from evenhand.model import Demand, ErrorCode, EvenhandError, Offer, Resources, TaskSpec, TaskState, TaskUpdate
from evenhand.store import open_store
from evenhand.store.backup import restore
from tests.local.processes import alive, lingering_command, processes_in
from tests.model.refusals import refusal
from tests.waiting import eventually

SHAPE = Resources.of(cpus=1)


@pytest.fixture
def temporary_folders(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return lambda: list(folder.iterdir())


async def agents_of(cluster):
    async with Operator(cluster.config) as operator:
        return [agent.spec for agent in await operator.list_agents()]


async def leave_running(cluster, command):
    async with Framework("test", master=cluster.config, keep_tasks=True) as framework:
        await framework.request([Demand("work", SHAPE, count=1)])
        async for event in framework:
            if isinstance(event, Offer):
                await framework.accept(event, [TaskSpec("task", command, SHAPE)])
            elif isinstance(event, TaskUpdate) and event.state is TaskState.RUNNING:
                return


async def test_agents_are_registered_on_entering_and_share_no_port():
    async with LocalCluster(agents=3, resources="cpus:2;ports:[1-6]", attributes={"rack": "a"}) as cluster:
        agents = await agents_of(cluster)
        assert read_config(cluster.config_path) == cluster.config and cluster.config.master == cluster.address
        assert cluster.config_path.stat().st_mode & 0o777 == 0o600
    assert [agent.id for agent in agents] == ["agent-1", "agent-2", "agent-3"]
    assert [list(agent.resources.ports) for agent in agents] == [[1, 2], [3, 4], [5, 6]]
    assert all(agent.resources.amount("cpus") == 2 and agent.attributes == {"rack": "a"} for agent in agents)
    assert sum(agent.resources.amount("mem") for agent in agents) * 2**20 < psutil.virtual_memory().total


async def test_lists_give_unlike_agents():
    async with LocalCluster(resources=["cpus:1", "cpus:5"], attributes=[{}, {"rack": "b"}]) as cluster:
        agents = await agents_of(cluster)
    assert [(agent.resources.amount("cpus"), agent.attributes) for agent in agents] == [(1, {}), (5, {"rack": "b"})]


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"agents": -1}, "agents"),
        ({"agents": 3, "resources": ["", ""]}, "resources"),
        ({"resources": ["", ""], "attributes": [{}]}, "attributes"),
        ({"attributes": "rack:a"}, "attributes"),
    ],
)
def test_contradictory_settings_are_refused(settings, field):
    assert refusal(LocalCluster, **settings).field == field


async def test_leaving_ends_every_process_and_removes_the_folder(tmp_path, temporary_folders):
    async with LocalCluster(resources="cpus:1") as cluster:
        await leave_running(cluster, lingering_command(tmp_path / "pids"))
        processes = processes_in(tmp_path / "pids")
        assert temporary_folders() and alive(processes) == processes
    assert not alive(processes) and not temporary_folders()
    with pytest.raises(EvenhandError, match="not running"):
        _ = cluster.address


async def test_cancelling_again_and_again_still_ends_every_process(tmp_path):
    async def hold():
        async with LocalCluster(resources="cpus:1") as cluster:
            await leave_running(cluster, lingering_command(tmp_path / "pids"))
            await asyncio.Event().wait()

    holding = asyncio.create_task(hold())
    await eventually((tmp_path / "pids").exists)
    processes = processes_in(tmp_path / "pids")
    await eventually(lambda: not holding.cancel())
    assert holding.cancelled() and not alive(processes)


def test_a_plain_with_needs_no_event_loop(tmp_path, temporary_folders, caplog):
    with pytest.raises(KeyError), LocalCluster(resources="cpus:1") as cluster:
        asyncio.run(leave_running(cluster, lingering_command(tmp_path / "pids")))
        processes = processes_in(tmp_path / "pids")
        raise KeyError("the test's own failure")
    assert not alive(processes) and not temporary_folders()
    assert "evenhand-local-cluster" not in [thread.name for thread in threading.enumerate()]
    assert not caplog.records


def test_a_plain_with_raises_what_stopped_the_start(temporary_folders):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(EvenhandError, match=str(port)), LocalCluster(port=port):
            pass
    assert not temporary_folders()


async def test_a_start_that_fails_halfway_leaves_nothing_running_and_no_config(tmp_path):
    async with LocalCluster(agents=0, dir=tmp_path) as earlier:
        left_by_a_crash = earlier.config_path.read_text()
    (tmp_path / "client.toml").write_text(left_by_a_crash)
    before = asyncio.all_tasks()
    with pytest.raises(EvenhandError, match="attribute name"):
        async with LocalCluster(attributes=[{}, {"a b": "c"}, {}], dir=tmp_path):
            pass
    assert not (tmp_path / "client.toml").exists()
    await eventually(lambda: asyncio.all_tasks() <= before)
    async with LocalCluster(agents=3, dir=tmp_path) as cluster:
        assert len(await agents_of(cluster)) == 3


async def test_two_clusters_cannot_share_a_folder(tmp_path):
    async with LocalCluster(dir=tmp_path) as first:
        with pytest.raises(EvenhandError) as caught:
            async with LocalCluster(dir=tmp_path):
                pass
        assert caught.value.code is ErrorCode.CONFLICT
        assert read_config(tmp_path / "client.toml").master == first.address
    assert not (tmp_path / "client.toml").exists()


async def test_the_cluster_outlives_a_removed_agent():
    async with LocalCluster(agents=2) as cluster, Operator(cluster.config) as operator:
        await operator.remove_agent("agent-1")
        assert [agent.id for agent in await agents_of(cluster)] == ["agent-2"]


async def test_a_users_own_config_is_neither_deleted_nor_replaced(tmp_path):
    own = 'master = "127.0.0.1:1"'
    async with LocalCluster(agents=0, dir=tmp_path) as cluster:
        path = cluster.config_path
        path.write_text(own)
    with pytest.raises(EvenhandError, match=f"{path} .* --dir"):
        async with LocalCluster(agents=0, dir=tmp_path):
            pass
    assert path.read_text() == own


async def test_a_folder_keeps_roles_tokens_and_if_it_is_free_the_port(tmp_path):
    async with LocalCluster(agents=0, dir=tmp_path) as cluster, Operator(cluster.config) as operator:
        first = cluster.config
        await operator.set_role("eng", weight=3)
    async with LocalCluster(agents=0, dir=tmp_path), Operator(first) as operator:
        assert [role.policy.weight for role in await operator.list_roles()] == [3]
    with socket.create_server(("127.0.0.1", int(first.master.partition(":")[2]))):
        async with LocalCluster(agents=0, dir=tmp_path) as cluster:
            assert cluster.address != first.master and cluster.config.token == first.token


@pytest.mark.parametrize("keeps_agent_folders", [False, True])
async def test_agents_from_a_backup_are_not_awaited(tmp_path, caplog, keeps_agent_folders):
    folder = tmp_path / "state"
    async with LocalCluster(agents=2, dir=folder) as cluster, Operator(cluster.config) as operator:
        records = await operator.backup()
    if not keeps_agent_folders:
        shutil.rmtree(folder)
    store = open_store(folder)
    await restore(store, records, replace=True)
    await store.close()
    async with LocalCluster(dir=folder) as cluster:
        assert [agent.id for agent in await agents_of(cluster)] == ["agent-1"]
    assert "agent-2" in caplog.text and "removed" in caplog.text


@pytest.mark.parametrize(("text", "cure"), [("{", "delete it"), ('{"version": 2}', "upgrade Evenhand")])
async def test_an_unreadable_record_of_the_last_run_is_refused_and_left(tmp_path, text, cure):
    (tmp_path / "local.json").write_text(text)
    with pytest.raises(EvenhandError, match=f"local.json .* {cure}"):
        async with LocalCluster(dir=tmp_path):
            pass
    assert (tmp_path / "local.json").read_text() == text


async def test_its_agents_and_clients_pin_the_ca():
    async with LocalCluster() as cluster, Operator(read_config(cluster.config_path)) as operator:
        assert (cluster.config.ca_fingerprint[:7], (await operator.cluster()).agents) == ("sha256:", 1)


def test_it_serves_http_only_on_request():
    with LocalCluster(agents=0) as cluster:
        assert (cluster.http_url, cluster.sign_in_url()) == ("", "")
    with LocalCluster(agents=0, http_port=0) as cluster:
        assert cluster.sign_in_url().startswith(f"{cluster.http_url}/#code=")
        with contextlib.closing(http.client.HTTPConnection(cluster.http_url.removeprefix("http://"))) as connection:
            connection.request("GET", "/metrics")
            assert connection.getresponse().status == 401
