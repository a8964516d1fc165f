"""What a real cluster shows to programs: JSON keys, CSV columns, variables, events, metrics and routes."""

import contextlib
import json
import re
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from evenhand.client import Framework, Operator
from evenhand.frameworks.jobs import JobKind, Jobs, JobSpec
from evenhand.local import LocalCluster
from evenhand.master import MasterSettings
from evenhand.model import Demand, Offer, Resources, ShardSpec, TaskSpec, history
from tests.compatibility import commands
from tests.waiting import eventually

KINDS = ("json", "csv", "environment", "event", "metric", "route")

_SCENARIO = Path(__file__).parents[1] / "scenarios/fairness/drf-paper.json"

# Each is run with --json, in this order. No list that one prints may be empty, or its keys would go unseen.
SAMPLES = (
    "role list",
    "role export",
    "role set eng --limit cpus:1 --force --dry-run",
    "role apply {folder}/roles.toml --force --dry-run",
    "agent list",
    "framework list",
    "task list",
    "task logs holder",
    "offer list",
    "hold list",
    "shard list",
    "token list",
    "token whoami",
    "token create viewer --kind read-only",
    "why sample",
    "why too-large --kind job",
    "events",
    "top",
    "job list",
    "job status too-large",
    "job logs variables",
    "job submit --cpus 100 --json true",
    "job apply {folder}/job.toml",
    "job pause web",
    "job resume web",
    "job abort web",
    "job rollback web",
    "job kill web",
    "replay {scenario}",
    "simulate {folder}/tasks.csv --agents 1 --resources cpus:1;mem:1024",
)
_ROLE_FILE = '[roles.eng]\nlimit = "cpus:1"\n'
_WORKLOAD = "role,arrival,duration,cpus,count\neng,0,10,1,2\n"
_JOB_FILE = 'name = "web"\ncommand = "sleep 601"\nresources = "cpus:100"\n[update]\npending = "fail"\n'

_WEB_ROUTES = ("/", "/health", "/ready", "/metrics")
_MESOS_ROUTES = ("/version", "/health", "/slaves", "/frameworks", "/tasks", "/roles", "/metrics/snapshot")


async def observe(folder):
    """The members of each subject, which is named as in `promised.txt`."""
    settings = MasterSettings(
        hold_after_seconds=0, min_runtime_seconds=0, offer_timeout_seconds=600, rescind_after_seconds=600
    )
    resources = "cpus:4;mem:4096;disk:1024;gpus:0;ports:[31000-31009]"
    cluster = LocalCluster(resources=resources, http_port=0, mesos_port=0, jobs=True, settings=settings)
    async with cluster, Operator(cluster.config) as operator, Jobs(cluster.config) as jobs:
        seen = [(f"event {group}", [name]) for group, name in (kind.split(".") for kind in history.KINDS)]
        seen.append(("environment of a task", await _variables(operator, jobs)))
        # A metric shows its labels only while it has a sample.
        async with _borrowing(cluster.config):
            seen += (first := await _routes_and_metrics(cluster))

            async def fresh_metrics():
                """The master serves one scrape for a second or more."""
                return (now := await _routes_and_metrics(cluster)) != first and now

            async with _busy(cluster.config, operator, jobs):
                seen += await eventually(fresh_metrics)
                seen += await _printed(cluster.config_path, folder)
    members = {}
    for subject, names in seen:
        members.setdefault(subject, set()).update(names)
    return members


async def _printed(config, folder):
    (folder / "job.toml").write_text(_JOB_FILE)
    (folder / "roles.toml").write_text(_ROLE_FILE)
    (folder / "tasks.csv").write_text(_WORKLOAD)
    seen = []
    for sample in SAMPLES:
        words = [word.format(folder=folder, scenario=_SCENARIO) for word in sample.split()]
        seen += _json_keys(f"`{_command_of(sample)}`", json.loads(await commands.call(*words, "--json", config=config)))
    for noun in ("task", "agent"):
        printed = await commands.call(noun, "list", "--csv", config=config)
        seen.append((f"csv `{noun} list`", printed.splitlines()[0].split(",")))
    return seen


def _command_of(sample):
    """Its words, with the flags that choose another output."""
    words = sample.split()
    command = words[:1] if words[0] in ("why", "replay", "simulate") else words[:2]
    return " ".join([*command, *re.findall(r"--dry-run|--kind job", sample)])


def _json_keys(name, value):
    """An inner object goes by its key alone, since it is alike wherever it turns up."""
    if isinstance(value, list):
        for item in value:
            yield from _json_keys(f"{name}[]", item)
    elif isinstance(value, dict):
        yield f"json {name}", value
        for key, item in value.items():
            yield from _json_keys(f".{key}", item)


async def _variables(operator, jobs):
    await jobs.submit(JobSpec("variables", ["env"], ports=1))

    async def has_ended():
        details = await jobs.get("variables")
        return details.status.state.is_terminal and details

    [instance] = (await eventually(has_ended)).instances
    output = b"".join([chunk async for chunk in operator.read_log(instance.launch_id)]).decode()
    return re.findall(r"(?m)^(\w+)=", output)


@contextlib.asynccontextmanager
async def _borrowing(config):
    """With every CPU in a preemptible task, which the next demand evicts."""
    async with Framework("borrower", roles=["ml"], master=config) as framework:
        await framework.request([Demand("all", Resources.of(cpus=4, mem=64), count=1, preemptible=True)])
        await framework.accept(await _offer(framework), [TaskSpec("borrower", ["sleep", "600"])])
        yield


@contextlib.asynccontextmanager
async def _busy(config, operator, jobs):
    """With one of everything that a command can list."""
    await operator.set_role("eng", limit="cpus:1000", guarantee="cpus:1")
    await operator.set_shards([ShardSpec("spare", roles=["ops"], max_agents=0)])
    too_large, small = Resources.of(cpus=100), Resources.of(cpus=1, mem=64)
    await jobs.submit(JobSpec("too-large", "true", resources=too_large))
    await jobs.apply(JobSpec("web", "sleep 600", kind=JobKind.SERVICE, instances=0))
    async with Framework("sample", roles=["eng"], master=config) as framework:
        await framework.request([Demand("small", small, count=1)])
        await framework.accept(await _offer(framework), [TaskSpec("holder", ["sleep", "600"])])
        await framework.request([Demand("small", small, count=1), Demand("large", Resources.of(cpus=4), count=1)])
        await _offer(framework)

        async def is_explained():
            return (await jobs.get("too-large")).status.waiting and await operator.list_holds()

        await eventually(is_explained)
        yield


async def _offer(framework):
    async for event in framework:
        if isinstance(event, Offer):
            return event


async def _routes_and_metrics(cluster):
    seen = []
    routes = [("web", cluster.http_url, path) for path in _WEB_ROUTES]
    routes += [("mesos", cluster.mesos_url, path) for path in _MESOS_ROUTES]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {cluster.config.token}"}) as session:
        for server, url, path in routes:
            async with session.get(url + path) as response:
                if response.status == 200:
                    seen.append((f"route {server} GET {path}", ()))
                if path == "/metrics":
                    for family in text_string_to_metric_families(await response.text()):
                        labels = [label for sample in family.samples for label in sample.labels]
                        seen.append((f"metric {family.name} ({family.type})", labels))
    return seen
