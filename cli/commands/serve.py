"""`evenhand serve`."""

import dataclasses
import logging
import math
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from evenhand.agent.open_files import raise_open_file_limit
from evenhand.agent.shell import DEFAULT_KEEP_SANDBOXES_SECONDS, MIN_LOG_BYTES, Agent
from evenhand.cli import policy_flags
from evenhand.cli.foreground import run_interruptibly
from evenhand.cli.options import (
    INSECURE_WARNING,
    AttributesFlag,
    HttpPortFlag,
    InsecureFlag,
    LogFormatFlag,
    MesosAnonymousFlag,
    MesosPortFlag,
    NoHttpFlag,
    PortFlag,
    ShareAccountFlag,
    StoreFlag,
    TlsFlag,
    blaming,
    checked_resources_text,
    default_folder,
    given_text,
    naming_flags,
    read_attributes,
    read_bytes,
    read_tls,
)
from evenhand.cli.output.text import warn
from evenhand.cli.serving.agent_process import AgentProcess
from evenhand.cli.serving.http_port import HttpPort
from evenhand.cli.serving.joining import (
    check_for_mistakes,
    complete_joining,
    given_joining,
    saved_joining,
    with_clients_config,
)
from evenhand.cli.serving.logs import log_to_stderr
from evenhand.cli.serving.master_process import MasterProcess
from evenhand.cli.serving.recalling import registered_flags
from evenhand.cli.serving.remembered import ForgetFlag, Settings
from evenhand.cli.tls_mismatch import check_tls_is_not_needed
from evenhand.client import ClientConfig
from evenhand.local.jobs_token import JOBS
from evenhand.local.loop import run_loop
from evenhand.master import Master, MasterSettings
from evenhand.master.server import DEFAULT_LEASE_SECONDS
from evenhand.master.tuning import tune_process
from evenhand.model import parse_amounts
from evenhand.model.durations import parse_duration
from evenhand.model.errors import invalid
from evenhand.model.phrases import duration
from evenhand.wire.channels import DEFAULT_HOST, DEFAULT_PORT, checked_address, is_loopback, split_address

app = typer.Typer(name="serve", help="Run a master, an agent or the jobs framework on its own.")

_DEFAULTS = MasterSettings()

_MastersFlag = Annotated[str | None, typer.Option("--master", metavar="A,B", help="Each master's HOST:PORT.")]
_FingerprintFlag = Annotated[
    str | None, typer.Option(metavar="SHA256", envvar="EVENHAND_CA_FINGERPRINT", help="From the join command.")
]
_InsecureMasterFlag = Annotated[bool, typer.Option("--insecure", help="For a master that has --insecure.")]
_TokenFileFlag = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Holds its token, instead of EVENHAND_TOKEN.")
]


@app.command("master")
def serve_master(
    folder: Annotated[
        Path | None, typer.Option("--dir", metavar="DIR", help="Where state and tokens go.  [default: ~/.evenhand]")
    ] = None,
    store: StoreFlag = None,
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = DEFAULT_HOST,
    port: PortFlag = DEFAULT_PORT,
    http_port: HttpPortFlag = None,
    no_http: NoHttpFlag = False,
    mesos_port: MesosPortFlag = None,
    mesos_anonymous: MesosAnonymousFlag = "",
    advertise: Annotated[str, typer.Option(metavar="HOST[:PORT]", help="How others reach this master.")] = "",
    masters: Annotated[str, typer.Option(metavar="A,B,C", help="All masters, for clients and agents to dial.")] = "",
    insecure: InsecureFlag = False,
    tls: TlsFlag = False,
    ca_cert: Annotated[Path | None, typer.Option(metavar="FILE", help="Your own CA's certificate, as PEM.")] = None,
    ca_key: Annotated[Path | None, typer.Option(metavar="FILE", help="That CA's key, as PEM.")] = None,
    lease: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help=f"How long a dead leader keeps the lead.  [default: {DEFAULT_LEASE_SECONDS}s]"
        ),
    ] = None,
    agent_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="When a silent agent becomes unreachable.")
    ] = f"{_DEFAULTS.agent_timeout_seconds:g}s",
    max_call_rate: Annotated[
        int, typer.Option(metavar="N", help="Calls a second for each token.")
    ] = _DEFAULTS.max_calls_per_second,
    renew_tokens: Annotated[
        bool, typer.Option("--renew-tokens", help="Make new admin and agent tokens if DIR has no valid ones.")
    ] = False,
    offer_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long a framework may hold an offer.")
    ] = f"{_DEFAULTS.offer_timeout_seconds:g}s",
    min_offer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TEXT", help="The least in a classic offer; repeat for alternatives.  [default: cpus:0.01;mem:32]"
        ),
    ] = None,
    hold_after: policy_flags.HoldAfterFlag = policy_flags.HOLD_AFTER,
    hold_for: policy_flags.HoldForFlag = policy_flags.HOLD_FOR,
    min_runtime: policy_flags.MinRuntimeFlag = policy_flags.MIN_RUNTIME,
    shard_dwell: policy_flags.ShardDwellFlag = policy_flags.SHARD_DWELL,
    forget_settings: ForgetFlag = False,
    log_format: LogFormatFlag = "text",
) -> None:
    """Run a master until Ctrl-C. Tasks outlive it.

    It remembers --store, --tls and its CA's files in DIR.
    """
    log_to_stderr(logging.INFO, log_format)
    folder = (folder or default_folder()).expanduser().absolute()
    given = {"--store": store, "--tls": read_tls(tls, insecure), **_given_ca(ca_cert, ca_key, insecure)}
    kept = Settings(folder, "master", given, forget=forget_settings)
    ca = (Path(kept.text("--ca-cert")), Path(kept.text("--ca-key"))) if kept.is_on("--ca-cert") else None
    if lease is not None and not kept.is_on("--store"):
        raise invalid("--lease", "is for masters that share a store: add --store etcd://HOST:PORT")
    lease_seconds = DEFAULT_LEASE_SECONDS if lease is None else math.ceil(parse_duration("--lease", lease))
    wants_https = kept.is_on("--tls") or not all(map(is_loopback, [host, *_hosts_told_to_others(advertise, masters)]))
    policies = policy_flags.read_settings(hold_after, hold_for, min_runtime, shard_dwell)
    settings = _master_settings(policies, offer_timeout, agent_timeout, max_call_rate, min_offer)
    if insecure:
        warn(INSECURE_WARNING)
    tune_process()

    async def serve_on(chosen_http_port: int | None) -> None:
        master = Master(
            folder,
            store=kept.text("--store"),
            host=host,
            port=port,
            http_port=chosen_http_port,
            mesos_port=mesos_port,
            mesos_anonymous=mesos_anonymous,
            advertise=advertise,
            tls=False if insecure else wants_https or None,
            ca=ca,
            lease_seconds=lease_seconds,
            renew_tokens=renew_tokens,
            settings=settings,
        )
        await MasterProcess(master, folder, masters, kept).run()

    flags = {"dir": "--dir", "store": "--store", "advertise": "--advertise", "lease_seconds": "--lease"}
    flags |= {"mesos_port": "--mesos-port", "mesos_anonymous": "--mesos-anonymous"}
    with (
        kept.explaining(),
        naming_flags(**flags, ca_certificate="--ca-cert", ca_key="--ca-key", http_port="--http-port"),
    ):
        run_loop(HttpPort.from_flags(port, http_port, no_http).serve(serve_on))


@app.command("agent")
def serve_agent(
    master: _MastersFlag = None,
    ca_fingerprint: _FingerprintFlag = None,
    insecure: _InsecureMasterFlag = False,
    token_file: _TokenFileFlag = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Where state, sandboxes and logs go.  [default: ~/.evenhand/agent]"),
    ] = None,
    resources: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Such as 'cpus:4;mem:8Gi'. The rest is detected.")
    ] = None,
    attributes: AttributesFlag = None,
    agent_id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Its id in the cluster.")] = None,
    hostname: Annotated[str | None, typer.Option(metavar="NAME", help="Instead of this machine's.")] = None,
    max_log_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Keep only the newest so much of each output.  [default: no cap]")
    ] = None,
    keep_sandboxes: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help=f"How long to keep an ended task's files.  [default: {duration(DEFAULT_KEEP_SANDBOXES_SECONDS)}]",
        ),
    ] = None,
    isolation: Annotated[
        Literal["auto", "poll", "none"] | None,
        typer.Option(help="Limit tasks by cgroups if possible, by polling, or not.  [default: auto]"),
    ] = None,
    share_account: ShareAccountFlag = None,
    forget_settings: ForgetFlag = False,
    log_format: LogFormatFlag = "text",
) -> None:
    """Offer this machine to a cluster.

    Ctrl-C kills its tasks, while SIGTERM leaves them for the next agent to adopt. It remembers its flags in DIR, so
    the next start needs only --dir. Those that are given win.
    """
    log_to_stderr(logging.INFO, log_format)
    raise_open_file_limit()
    folder = (folder or default_folder() / "agent").expanduser().absolute()
    machine = {
        "--resources": given_text(resources),
        "--attributes": given_text(attributes),
        "--hostname": hostname,
        "--isolation": isolation,
        "--max-log-size": max_log_size,
        "--keep-sandboxes": keep_sandboxes,
        "--share-account": share_account,
    }
    with naming_flags(dir="--dir"):
        kept = Settings(folder, "agent", machine, forget=forget_settings)
    flags = {"dir": "--dir", "work_dir": "--dir", "id": "--id", "hostname": "--hostname", "resources": "--resources"}
    with kept.explaining(), naming_flags(**flags, isolation="--isolation"):
        options = _agent_options(kept)
        given, saved = given_joining(master, token_file, ca_fingerprint, insecure, agent_id), saved_joining(folder)
        joining = complete_joining(given, folder)
        run_interruptibly(check_tls_is_not_needed(joining.config, "add --ca-fingerprint from its join command"))
        if saved is None or given.over(saved).config != saved.config:
            run_interruptibly(check_for_mistakes(joining.config))
        if saved is not None and not kept.has_record and None in (resources, attributes):
            kept.recall(run_interruptibly(registered_flags(joining, folder)))
            options = _agent_options(kept)
        agent = Agent(joining.config, folder, agent_id=joining.agent_id, **options)
    run_loop(AgentProcess(agent, joining, kept, folder).run())


@app.command("jobs")
def serve_jobs(
    master: _MastersFlag = None,
    ca_fingerprint: _FingerprintFlag = None,
    insecure: _InsecureMasterFlag = False,
    token_file: _TokenFileFlag = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", metavar="DIR", help="Where jobs and its token go.  [default: ~/.evenhand/jobs]"),
    ] = None,
    store: StoreFlag = None,
    host: Annotated[str, typer.Option("--host", metavar="HOST", help="The address to listen on.")] = DEFAULT_HOST,
    port: Annotated[
        int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="Its own port; 0 picks a free one.")
    ] = 0,
    advertise: Annotated[str, typer.Option(metavar="HOST[:PORT]", help="How clients reach it.")] = "",
    launch_rate: Annotated[float, typer.Option(metavar="N", help="The most launches a second, over all jobs.")] = 200,
    forget_settings: ForgetFlag = False,
    log_format: LogFormatFlag = "text",
) -> None:
    """Run the jobs framework until Ctrl-C. Tasks outlive it.

    It needs a delegate token. Given an admin's, it makes one and keeps it in DIR, where it also remembers --store.
    """
    from evenhand.cli.serving.jobs_process import JobsProcess
    from evenhand.frameworks.jobs.spec import check_launch_rate

    log_to_stderr(logging.INFO, log_format)
    folder = (folder or default_folder() / JOBS).expanduser().absolute()
    flags = {"dir": "--dir", "store": "--store", "host": "--host", "port": "--port", "advertise": "--advertise"}
    with naming_flags(**flags, launch_rate="--launch-rate"):
        check_launch_rate(launch_rate)
        config = with_clients_config(given_joining(master, token_file, ca_fingerprint, insecure, None))
        kept = Settings(folder, "jobs", {"--store": store}, forget=forget_settings)
        run_loop(JobsProcess(config, folder, kept, host, port, advertise, launch_rate).run())


def _given_ca(certificate: Path | None, key: Path | None, insecure: bool) -> dict[str, str | None]:
    if certificate is None and key is None:
        return dict.fromkeys(("--ca-cert", "--ca-key"), "" if insecure else None)
    if certificate is None or key is None:
        raise invalid("--ca-cert" if key is None else "--ca-key", "give both --ca-cert and --ca-key, or neither")
    if insecure:
        raise invalid("--insecure", "turns TLS off, which --ca-cert turns on: keep one")
    return {"--ca-cert": str(certificate.expanduser().absolute()), "--ca-key": str(key.expanduser().absolute())}


def _agent_options(kept: Settings) -> dict[str, Any]:
    options: dict[str, Any] = {
        "resources": checked_resources_text(kept.text("--resources")),
        "attributes": read_attributes(kept.text("--attributes")),
        "hostname": kept.text("--hostname") or None,
        "isolation": kept.text("--isolation") or "auto",
        "share_account": kept.is_on("--share-account"),
    }
    if seconds := kept.text("--keep-sandboxes"):
        options["keep_sandboxes_seconds"] = parse_duration("--keep-sandboxes", seconds)
    if size := kept.text("--max-log-size"):
        options["max_log_bytes"] = read_bytes("--max-log-size", size)
        if options["max_log_bytes"] < MIN_LOG_BYTES:
            raise invalid("--max-log-size", f"must be at least {MIN_LOG_BYTES // 1024}Ki")
    return options


def _hosts_told_to_others(advertise: str, masters: str) -> list[str]:
    with blaming("--advertise"):
        addresses = [checked_address(advertise)] if advertise else []
    with blaming("--masters"):
        addresses += ClientConfig(masters).addresses if masters else []
    return [split_address(address)[0] for address in addresses]


def _master_settings(
    policies: MasterSettings,
    offer_timeout: str,
    agent_timeout: str,
    max_call_rate: int,
    min_offer: list[str] | None,
) -> MasterSettings:
    with naming_flags(
        offer_timeout_seconds="--offer-timeout",
        agent_timeout_seconds="--agent-timeout",
        max_calls_per_second="--max-call-rate",
    ):
        settings = dataclasses.replace(
            policies,
            offer_timeout_seconds=parse_duration("--offer-timeout", offer_timeout),
            agent_timeout_seconds=parse_duration("--agent-timeout", agent_timeout),
            max_calls_per_second=max_call_rate,
        )
    if not min_offer:
        return settings
    with blaming("--min-offer"):
        return dataclasses.replace(settings, min_offer=tuple(map(parse_amounts, min_offer)))
