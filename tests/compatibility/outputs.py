"""What a real cluster shows to programs, as lines of text: keys, columns, metrics, routes and variables."""

import asyncio
import contextlib
import json
import re
import tempfile
from pathlib import Path

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from evenhand.client import Framework, Operator
from evenhand.frameworks.jobs import JobKind, Jobs, JobSpec
from evenhand.local import LocalCluster
from evenhand.master import MasterSettings
from evenhand.model import Demand, Offer, Resources, ShardSpec, TaskSpec
from evenhand.model.history import KINDS
from tests.compatibility import commands
from tests.waiting import eventually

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
    "simulate --example {folder}/example",
)
_ROLE_FILE = '[roles.eng]\nlimit = "cpus:1"\n'
_JOB_FILE = 'name = "web"\ncommand = "sleep 601"\nresources = "cpus:100"\n[update]\npending = "fail"\n'

# The keys of these objects are the user's own names, or depend on what happened.
_DATA = {"agent_reasons", "attributes", "details", "entries", "reasons", "reservations", "roles", "ruled_out"}
_RESOURCES = {"cpus", "mem", "disk", "gpus", "ports"}
_WEB_ROUTES = ("/", "/health", "/ready", "/metrics")
_MESOS_ROUTES = "version health slaves frameworks tasks roles metrics/snapshot"


def lines():
    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(_lines(Path(folder)))


def json_lines(name, value):
    """One line for each object. An inner one goes by its key alone, since it is alike wherever it turns up."""
    if isinstance(value, list):
        for item in value:
            yield from json_lines(f"{name}[]", item)
    elif isinstance(value, dict) and name.removeprefix(".") not in _DATA and not value.keys() <= _RESOURCES:
        yield f"json {name} has {', '.join(sorted(value))}"
        for key, item in value.items():
            yield from json_lines(f".{key}", item)


async def _lines(folder):
    settings = MasterSettings(hold_after_seconds=0, offer_timeout_seconds=600, rescind_after_seconds=600)
    resources = "cpus:4;mem:4096;disk:1024;gpus:0;ports:[31000-31009]"
    cluster = LocalCluster(resources=resources, http_port=0, mesos_port=0, jobs=True, settings=settings)
    async with cluster, Operator(cluster.config) as operator, Jobs(cluster.config) as jobs:
        found = [f"event {kind}" for kind in KINDS] + await _variable_lines(operator, jobs)
        async with _busy(cluster.config, operator, jobs):
            found += await _http_lines(cluster)
            (folder / "job.toml").write_text(_JOB_FILE)
            (folder / "roles.toml").write_text(_ROLE_FILE)
            for sample in SAMPLES:
                words = [word.format(folder=folder, scenario=_SCENARIO) for word in sample.split()]
                printed = await commands.call(*words, "--json", config=cluster.config_path)
                found += json_lines(f"`{command_of(sample)}`", json.loads(printed))
            for noun in ("task", "agent"):
                printed = await commands.call(noun, "list", "--csv", config=cluster.config_path)
                found.append(f"csv `{noun} list` has {', '.join(sorted(printed.splitlines()[0].split(',')))}")
    return found


def command_of(sample):
    """Its words, with the flags that choose another output."""
    words = sample.split()
    return " ".join(
        [*words[: 1 if words[0] in ("why", "replay", "simulate") else 2], *re.findall(r"--dry-run|--kind job", sample)]
    )


async def _variable_lines(operator, jobs):
    await jobs.submit(JobSpec("variables", ["env"], ports=1))

    async def has_ended():
        details = await jobs.get("variables")
        return details.status.state.is_terminal and details

    [instance] = (await eventually(has_ended)).instances
    output = b"".join([chunk async for chunk in operator.read_log(instance.launch_id)]).decode()
    return [f"variable {name}" for name in re.findall(r"^((?:EVENHAND|PORT|CUDA)\w*)=", output, re.MULTILINE)]


@contextlib.asynccontextmanager
async def _busy(config, operator, jobs):
    """With one of everything that a command can list."""
    await operator.set_role("eng", limit="cpus:1000", guarantee="mem:1")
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


async def _http_lines(cluster):
    found = []
    routes = [("web", cluster.http_url, path) for path in _WEB_ROUTES]
    routes += [("mesos", cluster.mesos_url, f"/{path}") for path in _MESOS_ROUTES.split()]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {cluster.config.token}"}) as session:
        for server, url, path in routes:
            async with session.get(url + path) as response:
                found.append(f"route {server} GET {path} answers {response.status}")
                if path == "/metrics":
                    found += _metric_lines(await response.text())
    return found


def _metric_lines(text):
    for family in text_string_to_metric_families(text):
        yield f"metric {family.name} is a {family.type}"
        if labels := {label for sample in family.samples for label in sample.labels}:
            yield f"metric {family.name} has {', '.join(sorted(labels))}"
