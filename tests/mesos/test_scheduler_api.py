"""The scheduler API over plain HTTP, against a real master and agent."""

import base64
import contextlib
import http.client
import json
import time
import uuid

import aiohttp
import pytest

from evenhand.client import Operator
from evenhand.local import LocalCluster
from evenhand.master import Master
from evenhand.master.core.tokens import Holder
from evenhand.master.mesos.events import write_update
from evenhand.master.mesos.scheduler_api import _wait_for_rate
from evenhand.model import EvenhandError, Principal, TaskReason, TaskState, TaskUpdate
from evenhand.wire.clock import now
from tests.etcd_server import EtcdServer
from tests.mesos.framework import MesosFramework, amount, basic, scalars, task_info
from tests.waiting import eventually

AWARE = [{"type": "PARTITION_AWARE"}]
SUBSCRIBE = {"type": "SUBSCRIBE", "subscribe": {"framework_info": {"name": "raw", "user": "", "role": "ads"}}}


@pytest.fixture(scope="module")
def cluster():
    resources = "cpus:4;mem:1024;disk:100;ports:[31000-31009];cpus(ads):1"
    with LocalCluster(resources=resources, attributes={"rack": "01"}, mesos_port=0, mesos_anonymous="guest") as cluster:
        yield cluster


@pytest.fixture
async def operator(cluster):
    async with Operator(cluster.config) as operator:
        yield operator


@pytest.fixture
def subscribed(cluster):
    return lambda token=cluster.config.token, **info: MesosFramework(cluster.mesos_url, token, **info)


async def send(url, method="POST", path="/api/v1/scheduler", **options):
    async with (
        aiohttp.ClientSession() as http,
        http.request(method, url + path, allow_redirects=False, **options) as response,
    ):
        return response.status, "" if "Mesos-Stream-Id" in response.headers else await response.text(), response.headers


async def test_offers_carry_reservations_ports_and_attributes_in_either_form(subscribed):
    async with subscribed(role="ads") as legacy:
        assert legacy.response.headers["Content-Type"] == "application/json"
        assert legacy.response.headers["Transfer-Encoding"] == "chunked"
        offer = await legacy.offer()
        assert await legacy.read() == {"type": "HEARTBEAT"}
    by_name = {(each["name"], each["role"]): each for each in offer["resources"]}
    assert [by_name["cpus", role]["scalar"]["value"] for role in ("*", "ads")] == [4, 1]
    assert by_name["ports", "*"]["ranges"] == {"range": [{"begin": 31000, "end": 31009}]}
    assert offer["attributes"] == [{"name": "rack", "type": "TEXT", "text": {"value": "01"}}]
    capabilities = [{"type": "MULTI_ROLE"}, {"type": "RESERVATION_REFINEMENT"}]
    call = {"suppressed_roles": "web"}
    async with subscribed(roles=["web", "ads"], capabilities=capabilities, subscribe=call) as modern:
        offer = await modern.offer()
    assert offer["allocation_info"] == {"role": "ads"}
    assert all("role" not in each and each["allocation_info"] == {"role": "ads"} for each in offer["resources"])
    assert offer["resources"][-1]["reservations"] == [{"type": "STATIC", "role": "ads"}]


async def test_commands_are_read_leniently_and_run_as_written(subscribed, tmp_path):
    out = tmp_path / "out"
    command = {
        "shell": "false",
        "value": "/bin/sh",
        "arguments": ["sh", "-c", f'test -d "$MESOS_SANDBOX" && echo "$WORD $PORT0" > {out}'],
        "environment": {"variables": {"name": "WORD", "value": "größe"}},
        "uris": [],
        "outputfile": "unknown",
    }
    ports = {"name": "ports", "type": "RANGES", "ranges": {"range": {"begin": "31004", "end": 31004.0}}, "role": "*"}
    odd = task_info("odd", command, container=None) | {"resources": [*scalars(cpus="0.5", mem=32), ports]}
    async with subscribed() as framework:
        await framework.launch(await framework.offer(), odd, task_info("fails", "exit 3"))
        ended = await framework.endings(2)
    assert ended["odd"]["state"] == "TASK_FINISHED"
    assert out.read_text() == "größe 31004\n"
    assert (ended["fails"]["state"], ended["fails"]["message"]) == ("TASK_FAILED", "Command exited with status 3")


async def test_a_task_that_leaves_out_cpus_or_mem_runs_and_is_charged_for_both(subscribed, operator):
    await operator.set_role("lean", limit="cpus:2;mem:256")
    sizes = {"only-cpus": scalars(cpus=0.5), "no-mem": scalars(cpus=0.5, mem=0), "no-cpus": scalars(cpus=0, mem=64)}
    async with subscribed(role="lean") as framework:
        tasks = [task_info(name, "true") | {"resources": size} for name, size in sizes.items()]
        await framework.launch(await framework.offer(), *tasks)
        assert {status["state"] for status in (await framework.endings(3)).values()} == {"TASK_FINISHED"}
        listed = await operator.list_tasks(role="lean", include_ended=True)
    assert {task.update.task_id: str(task.resources) for task in listed} == {
        "only-cpus": "cpus:0.5;mem:64",
        "no-mem": "cpus:0.5;mem:64",
        "no-cpus": "cpus:1;mem:64",
    }


async def test_parts_of_a_gpu_are_launched_and_the_rest_is_offered():
    with LocalCluster(resources="cpus:4;mem:1024;gpus:1", mesos_port=0) as cluster:
        async with MesosFramework(cluster.mesos_url, cluster.config.token) as framework:
            part = task_info("part", "sleep 600") | {"resources": scalars(cpus=1, mem=32, gpus=0.25)}
            await framework.launch(await framework.offer(), part)
            assert (await framework.update())["state"] == "TASK_RUNNING"
            assert amount(await framework.offer(), "gpus") == 0.75


async def test_a_task_without_mem_cannot_pass_its_roles_limit_of_it(subscribed, operator, tmp_path):
    await operator.set_role("tight", limit="mem:64")
    async with subscribed(role="tight") as framework:
        free_rider = task_info("free-rider", f"touch {tmp_path}/ran") | {"resources": scalars(cpus=1)}
        await framework.launch(await framework.offer(), task_info("all", "true", mem=64), free_rider)
        ended = await framework.endings(2)
    assert (ended["all"]["state"], ended["free-rider"]["state"]) == ("TASK_FINISHED", "TASK_LOST")
    assert "names no mem" in ended["free-rider"]["message"] and not (tmp_path / "ran").exists()


async def test_a_request_for_cpus_alone_is_offered_their_memory_too(subscribed):
    async with subscribed(role="asks", subscribe={"suppressed_roles": "asks"}) as framework:
        await framework.call("REQUEST", requests=[{"resources": scalars(cpus=1)}] * 2)
        offer = await framework.offer()
        assert (amount(offer, "cpus"), amount(offer, "mem")) == (2, 408)
        await framework.launch(offer, *(task_info(name, "true") | {"resources": scalars(cpus=1)} for name in "ab"))
        assert {status["state"] for status in (await framework.endings(2)).values()} == {"TASK_FINISHED"}


async def test_what_is_unsupported_ends_in_an_event_and_never_runs(subscribed, tmp_path):
    touch = f"touch {tmp_path}/ran"
    volume = scalars(disk=1)[0] | {"disk": {"persistence": {"id": "v"}}}
    dynamic = scalars(cpus=1)[0] | {"reservations": [{"type": "DYNAMIC", "role": "ads"}]}
    # Each id is a part of the expected message.
    tasks = [
        task_info("containers", touch, container={"type": "DOCKER", "docker": {"image": "alpine"}}),
        task_info("container", touch, container={}),
        task_info("command.container", {"value": touch, "container": {}}),
        task_info("containerInfo", touch, containerInfo={"type": "DOCKER"}),
        task_info("executor_info", touch, executor_info={}),
        task_info("shared", touch) | {"resources": [scalars(cpus=1)[0] | {"shared": {}}]},
        task_info("custom executors", touch, executor={"executor_id": {"value": "e"}}),
        task_info("URIs", {"value": touch, "uris": {"value": "file:///a"}}),
        task_info("health checks", touch, health_check={"type": "TCP"}),
        task_info("somebody", {"value": touch, "user": "somebody"}),
        task_info("volumes", touch) | {"resources": [volume]},
        task_info("dynamic reservations", touch) | {"resources": [dynamic]},
        task_info("an amount", touch) | {"resources": []},
        task_info("elsewhere", touch, agent_id={"value": "elsewhere"}),
        task_info("is left", touch, cpus=99),
    ]
    async with subscribed() as framework:
        await framework.launch(await framework.offer(), *tasks, task_info("fine", "true"))
        ended = await framework.endings(len(tasks) + 1)
        assert ended.pop("fine")["state"] == "TASK_FINISHED"
        for task_id, status in ended.items():
            assert (status["state"], "uuid" in status) == ("TASK_ERROR", False)
            assert task_id in status["message"]

        operations = [
            {"type": "RESERVE", "reserve": {"resources": [dynamic]}},
            {"type": "LAUNCH", "launch": {"task_infos": task_info("after", touch)}},
            {"type": "LAUNCH_GROUP", "launch_group": {"task_group": {"tasks": [task_info("pod", touch)]}}},
        ]
        await framework.call("ACCEPT", offer_ids=(await framework.offer())["id"], operations=operations)
        assert "RESERVE" in (await framework.next("ERROR"))["message"]
        assert [each["state"] for each in (await framework.endings(2)).values()] == ["TASK_ERROR"] * 2
        for kind in ("MESSAGE", "SHUTDOWN"):
            assert (await framework.post(kind))[0] == 400
            assert kind in (await framework.next("ERROR"))["message"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("capabilities", "states"), [([], ["LOST"] * 3), (AWARE, ["DROPPED", "DROPPED", "UNKNOWN"])])
async def test_losses_are_told_in_the_words_that_the_framework_knows(subscribed, capabilities, states):
    async with subscribed(capabilities=capabilities) as framework:
        offer = await framework.offer()
        await framework.call("DECLINE", offer_ids=[offer["id"], {"value": "junk"}], filters={"refuse_seconds": 1e30})
        await framework.launch(offer, task_info("stale", "true"))
        await framework.launch(offer | {"id": {"value": "junk"}}, task_info("junk", "true"))
        await framework.call("KILL", task_id={"value": "never"})
        updates = [await framework.update() for _ in states]
        assert [each["state"] for each in updates] == [f"TASK_{state}" for state in states]
        assert [each["reason"] for each in updates] == [*["REASON_INVALID_OFFERS"] * 2, "REASON_RECONCILIATION"]
        await framework.call("REVIVE")
        assert (await framework.offer())["id"] != offer["id"]


async def test_a_successor_gets_the_same_uuid_reconciles_kills_and_tears_down(subscribed, operator):
    async with subscribed(failover_timeout=1e12) as first:
        await first.launch(await first.offer(), task_info("long", "sleep 600"))
        running = (await first.next("UPDATE"))["status"]
        assert uuid.UUID(bytes=base64.b64decode(running["uuid"])).version == 4
        async with subscribed(id=first.id, failover_timeout=60) as second:
            assert (await first.next("ERROR"))["message"].startswith("Framework failed over")
            assert await second.update() == running
            assert (await first.post("REVIVE"))[0] in (400, 403)
            await second.launch(await second.offer(), task_info("long", "true"))
            assert "is in use" in (await second.update())["message"]
    async with subscribed(id=first.id, failover_timeout=60) as third:
        named = {"task_id": running["task_id"]}
        for tasks in ([], [named], *([named | {"agent_id": id}] for id in (running["agent_id"], {"value": "old"}))):
            await third.call("RECONCILE", tasks=tasks)
            status = await third.update()
            assert (status["state"], status["reason"]) == ("TASK_RUNNING", "REASON_RECONCILIATION")
            assert "uuid" not in status
        await third.call("KILL", **named, kill_policy={"grace_period": {"nanoseconds": "1000000"}})
        assert (await third.update())["state"] == "TASK_KILLED"
        await third.call("TEARDOWN")
        while event := await third.read():
            assert event["type"] != "ERROR"
    async with subscribed(id=first.id) as late:
        assert late.first["error"]["message"].startswith("Framework has been removed")


async def test_a_request_brings_offers_of_its_size_until_it_is_withdrawn_or_spent(subscribed):
    async with subscribed(subscribe={"suppressed_roles": ["*"]}) as framework:
        request = {"resources": scalars(cpus=0.5, mem=64)}
        await framework.call("REQUEST", requests=[request, request, request | {"agent_id": {"value": "elsewhere"}}])
        offer = await framework.offer()
        assert (amount(offer, "cpus"), amount(offer, "mem")) == (1, 128)
        await framework.call("REQUEST", requests=[])
        rest = await framework.offer()
        assert amount(rest, "disk") == 100
        await framework.call("REQUEST", requests=request)
        await framework.call("DECLINE", offer_ids=[offer["id"], rest["id"]], filters={"refuse_seconds": 0})
        offer = await framework.offer()
        assert amount(offer, "cpus") == 0.5
        await framework.launch(offer, task_info("asked", "true", cpus=0.5, mem=64))
        await framework.endings(1)
        await framework.call("REVIVE")
        assert amount(await framework.offer(), "disk") == 100


async def test_a_request_may_name_only_an_agent_or_its_role_in_the_old_way(subscribed):
    async with subscribed(roles=["ads", "web"], subscribe={"suppressed_roles": ["ads", "web"]}) as framework:
        await framework.call("REQUEST", requests={"resources": scalars(cpus=0.5)[0] | {"role": "web"}})
        offer = await framework.offer()
        assert (offer["allocation_info"], amount(offer, "cpus")) == ({"role": "web"}, 0.5)
    async with subscribed(subscribe={"suppressed_roles": "*"}) as framework:
        await framework.call("REQUEST", requests={"agent_id": offer["agent_id"], "resources": {}})
        assert amount(await framework.offer(), "disk") == 100


async def test_an_update_changes_the_roles_of_its_own_framework_only(subscribed):
    async with subscribed(role="ads") as framework:
        offer, info = await framework.offer(), {"name": "renamed", "roles": ["web"], "id": framework.id}
        assert (await framework.post("UPDATE_FRAMEWORK", framework_info=info | {"id": {"value": "other"}}))[0] == 400
        assert (await framework.post("UPDATE_FRAMEWORK", framework_info=info))[0] == 200
        assert await framework.next("RESCIND") == {"offer_id": offer["id"]}
        assert (await framework.offer())["allocation_info"] == {"role": "web"}


async def test_a_framework_of_root_gets_its_tokens_user_and_no_task_does_better(subscribed, operator):
    token = await operator.create_token(Principal("etl", roles=["etl"], user="nobody"))
    async with subscribed(token, role="etl", user="root") as framework:
        tasks = task_info("plain", 'test "$(id -un)" = nobody'), task_info("root", {"value": "true", "user": "root"})
        await framework.launch(await framework.offer(), *tasks)
        ended = await framework.endings(2)
    assert ended["root"]["state"] == "TASK_ERROR"
    # An agent that is not root cannot change users.
    assert ended["plain"]["state"] == "TASK_FINISHED" or "the agent is not root" in ended["plain"]["message"]


async def test_a_call_over_the_rate_waits_before_it_is_refused(monkeypatch):
    holder = Holder(Principal("busy", roles=["ads"], user="nobody"), "", 0, calls_per_second=100)
    for _ in range(2):
        holder.admit(now(), 499)
    await _wait_for_rate(holder, 10)
    monkeypatch.setattr("evenhand.master.mesos.scheduler_api._RATE_WAIT_SECONDS", 0.01)
    with pytest.raises(EvenhandError, match="slow down"):
        await _wait_for_rate(holder, 499)


async def test_bad_requests_get_the_statuses_of_mesos(cluster, subscribed):
    url, admin = cluster.mesos_url, basic(cluster.config.token)
    json_type = {"Content-Type": "application/json"}
    async with subscribed() as framework:
        revive, own = {"type": "REVIVE", "framework_id": framework.id}, framework.headers
        for expected, options in [
            (401, {"json": SUBSCRIBE}),
            (401, {"json": SUBSCRIBE, "headers": basic("wrong")}),
            (401, {"json": revive, "headers": {"Mesos-Stream-Id": own["Mesos-Stream-Id"]}}),
            (403, {"json": SUBSCRIBE, "headers": basic(Master(cluster.config_path.parent).agent_config.token)}),
            (403, {"json": revive | {"framework_id": {"value": "f"}}, "headers": admin | {"Mesos-Stream-Id": "x"}}),
            (405, {"method": "GET"}),
            (406, {"json": SUBSCRIBE, "headers": admin | {"Accept": "application/x-protobuf"}}),
            (413, {"data": b" " * 70_000, "headers": json_type}),
            (415, {"data": b"\x10\x01", "headers": admin | {"Content-Type": "application/x-protobuf"}}),
            (400, {"data": b"[" * 50_000, "headers": admin | json_type}),
            (400, {"json": SUBSCRIBE, "headers": own}),
            (400, {"json": revive, "headers": admin}),
            (400, {"json": revive, "headers": admin | {"Mesos-Stream-Id": "stale"}}),
            (400, {"json": revive | {"framework_id": {"value": "other"}}, "headers": own}),
            (400, {"json": revive | {"type": "DANCE"}, "headers": own}),
            (400, {"json": revive | {"revive": {"roles": ["other"]}}, "headers": own}),
            (400, {"json": revive | {"type": "ACKNOWLEDGE", "acknowledge": {"uuid": "é"}}, "headers": own}),
            (501, {"path": "/master/mesos.internal.RegisterFrameworkMessage"}),
            (202, {"json": revive, "headers": own, "path": "/master/api/v1/scheduler/"}),
            (200, {"method": "GET", "path": "/version"}),
        ]:
            status, text, _ = await send(url, **options)
            assert status == expected, (options, text)


async def test_anonymous_callers_have_the_named_tokens_rights_and_no_web_page_does(cluster, operator, subscribed):
    await operator.create_token(Principal("guest", roles=["ads"], user="nobody"))
    assert (await send(cluster.mesos_url, json=SUBSCRIBE))[0] == 200
    for headers in ({"Origin": "http://page.example"}, {"Sec-Fetch-Site": "same-site"}, {"Host": "rebound.example"}):
        assert (await send(cluster.mesos_url, json=SUBSCRIBE, headers=headers))[0] == 403
    assert (await send(cluster.mesos_url, data=json.dumps(SUBSCRIBE)))[0] == 415
    assert (await send(cluster.mesos_url, json=SUBSCRIBE, headers=basic("wrong")))[0] == 401
    for info, cause in (({"role": "web"}, "may not use the role"), ({"role": "ads", "user": "bin"}, "'nobody'")):
        async with subscribed("", **info) as refused:
            assert (refused.response.status, cause in await refused.response.text()) == (403, True)
    async with subscribed() as admins, subscribed("", role="ads", id=admins.id) as thief:
        assert thief.response.status == 403
    async with subscribed("", role="ads") as guest:
        await operator.revoke_token("guest")
        assert "revoked" in (await guest.next("ERROR"))["message"]
    assert (await send(cluster.mesos_url, json=SUBSCRIBE))[0] == 401


async def test_heartbeats_keep_the_stream_and_the_connection_of_its_calls_open(subscribed, monkeypatch):
    monkeypatch.setattr("evenhand.master.mesos.stream.HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr("evenhand.master.web.connections.STALL_SECONDS", 0.8)
    async with subscribed(subscribe={"suppressed_roles": "*"}) as framework:
        body = json.dumps({"type": "SUPPRESS", "framework_id": framework.id})
        with contextlib.closing(http.client.HTTPConnection(framework.url.split("/")[2])) as connection:
            for beats in (20, 0):
                connection.request(
                    "POST", "/api/v1/scheduler", body, framework.headers | {"Content-Type": "application/json"}
                )
                with connection.getresponse() as response:
                    assert (response.status, response.read()) == (202, b"")
                for _ in range(beats):
                    await framework.next("HEARTBEAT")


async def test_a_framework_that_stops_reading_is_dropped(subscribed, operator, monkeypatch):
    monkeypatch.setattr("evenhand.master.streams._UNSENT_TO_DROP", 50)
    async with subscribed(name="deaf") as framework:
        await framework.launch(await framework.offer(), *({"task_id": {"value": f"t{n}"}} for n in range(100)))

        async def is_gone():
            return all(each.spec.name != "deaf" for each in await operator.list_frameworks())

        await eventually(is_gone)
        assert (await framework.post("REVIVE"))[0] == 403


def test_a_task_whose_agent_is_awaited_is_not_called_lost():
    assert not list(write_update(TaskUpdate("t", TaskState.UNKNOWN, reason=TaskReason.AGENT_AWAITED), frozenset()))


async def test_a_master_that_stops_keeps_a_framework_without_a_failover_timeout(tmp_path):
    master = Master(tmp_path, port=0, mesos_port=0)
    await master.start()
    async with MesosFramework(master.mesos_url, master.config.token) as before:
        await master.stop()
    async with master, MesosFramework(master.mesos_url, master.config.token, id=before.id) as after:
        assert after.id == before.id


async def test_a_removed_agent_is_told_as_rescind_loss_and_failure():
    async with (
        LocalCluster(resources="cpus:1;mem:256", mesos_port=0) as cluster,
        Operator(cluster.config) as operator,
        MesosFramework(cluster.mesos_url, cluster.config.token) as framework,
    ):
        await framework.launch(await framework.offer(), task_info("long", "sleep 600"))
        running, offer = await framework.update(), await framework.offer()
        await operator.remove_agent("agent-1", force=True)
        assert await framework.next("RESCIND") == {"offer_id": offer["id"]}
        assert (await framework.update())["state"] == "TASK_LOST"
        assert await framework.next("FAILURE") == {"agent_id": running["agent_id"]}


def test_the_anonymous_name_needs_the_port(tmp_path):
    with pytest.raises(EvenhandError, match="no use without a Mesos port"):
        Master(tmp_path, mesos_anonymous="guest")


async def test_a_standby_redirects_to_the_leader_and_pauses_without_one(tmp_path, etcd):
    store = etcd.url("mesos")
    async with (
        Master(tmp_path / "a", store=store, port=0, mesos_port=0) as leader,
        Master(tmp_path / "b", store=store, port=0, mesos_port=0) as standby,
    ):
        status, _, headers = await send(standby.mesos_url, "GET", "/master/tasks?limit=1")
        assert (status, headers["Location"]) == (307, leader.mesos_url.removeprefix("http:") + "/master/tasks?limit=1")
        async with MesosFramework(standby.mesos_url, "", {"credentials": {"secret": leader.config.token}}) as framework:
            await framework.call("SUPPRESS")
    async with (
        Master(tmp_path / "a", store=store, port=0),
        Master(tmp_path / "b", store=store, port=0, mesos_port=0) as standby,
    ):
        start = time.monotonic()
        assert (await send(standby.mesos_url, json=SUBSCRIBE))[0] == 503
        assert time.monotonic() - start > 0.9


@pytest.fixture
def etcd():
    with EtcdServer() as server:
        yield server
