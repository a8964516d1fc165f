"""`evenhand role`."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from evenhand.cli.calling import call_master
from evenhand.cli.files.role_file import VERSION, check_not_empty, read_role_file, write_role_file
from evenhand.cli.options import JsonFlag, MasterFlag, blaming, joined, naming_flags
from evenhand.cli.output.json_output import print_json, roles_json
from evenhand.cli.output.tables import print_table
from evenhand.cli.output.text import ABSENT, say, warn
from evenhand.cli.role_update import RoleUpdate, configured_policies
from evenhand.client import Operator
from evenhand.model import RoleStatus
from evenhand.model.amounts import display_order
from evenhand.model.phrases import counted, percent, short_amount
from evenhand.model.roles import parse_role_change

app = typer.Typer(name="role", help="See and change weights, guarantees and limits.")

RoleName = Annotated[str, typer.Argument(metavar="NAME", help="A role, such as eng or eng/web.")]
ForceFlag = Annotated[
    bool,
    typer.Option(
        "--force",
        help="Allow a limit below present use, guarantees beyond the cluster, or a resource that no agent has.",
    ),
]
DryRunFlag = Annotated[
    bool, typer.Option("--dry-run", help="Print what it would do to roles, offers, tasks and demand; change nothing.")
]
DryRunJsonFlag = Annotated[bool, typer.Option("--json", help="With --dry-run, print JSON.")]

_HEADERS = ("ROLE", "WEIGHT", "SHARE", "ENTITLED", "", "GUARANTEE", "LIMIT", "USED", "OFFERED", "WAITING")


@app.command("list")
def list_roles(as_json: JsonFlag = False, master: MasterFlag = None) -> None:
    """Show the role tree: what each may have, holds and waits for."""
    roles, awaited_agents = call_master(master, _roles_and_awaited_agents)
    if as_json:
        print_json(roles_json(roles, awaits_agents=bool(awaited_agents)))
        return
    print_table(_HEADERS, (row for role in roles for row in _rows(role)), right={*_HEADERS} - {"ROLE", ""})
    if awaited_agents:
        hold = "roles under a limit are on hold, since " if any(role.policy.limit for role in roles) else ""
        agents = counted(awaited_agents, "awaited agent")
        warn(f"note: {hold}what runs on {agents} is not known yet; see `evenhand agent list`")


@app.command("set")
def set_role(
    name: RoleName,
    weight: Annotated[float | None, typer.Option(metavar="W", help="Its weight among its siblings.")] = None,
    limit: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Limits, such as 'cpus:8;gpus:0'.")] = None,
    guarantee: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Guarantees, such as 'cpus:2'.")] = None,
    force: ForceFlag = False,
    dry_run: DryRunFlag = False,
    as_json: DryRunJsonFlag = False,
    master: MasterFlag = None,
) -> None:
    """Create or change one role. What is not given stays.

    In --limit and --guarantee, `gpus:none` lifts one resource and `none` lifts all.
    """
    with naming_flags(weight="--weight", guarantee="--guarantee", limit="--limit"):
        change = parse_role_change(name, weight, _text("--guarantee", guarantee), _text("--limit", limit))
    update = RoleUpdate(force, dry_run, as_json, master)
    call_master(master, lambda operator: update.apply(operator, [change]))


@app.command("delete")
def delete_role(name: RoleName, master: MasterFlag = None) -> None:
    """Drop a role's settings. Its sub-roles and tasks stay."""
    call_master(master, lambda operator: operator.delete_role(name))
    say(f"dropped {name}")


@app.command("apply")
def apply_roles(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="TOML as `role export` prints it, Mesos quota or weights, or a queues.yaml."
        ),
    ],
    prune: Annotated[
        bool, typer.Option("--prune", help="Also drop those settings from the roles that FILE does not name.")
    ] = False,
    force: ForceFlag = False,
    dry_run: DryRunFlag = False,
    as_json: DryRunJsonFlag = False,
    master: MasterFlag = None,
) -> None:
    """Set the roles that a file names, all or nothing.

    TOML sets all their settings. A file of Mesos or YuniKorn sets only their quota, or their weights.
    """
    update, read = RoleUpdate(force, dry_run, as_json, master), read_role_file(file)
    call_master(master, lambda operator: update.apply_file(operator, read, prune=prune))


@app.command("export")
def export_roles(as_json: JsonFlag = False, master: MasterFlag = None) -> None:
    """Print the tree as a file for `role apply`."""
    policies = call_master(master, configured_policies)
    if as_json:
        print_json({"version": VERSION, "roles": policies})
    else:
        # TOML is UTF-8 whatever the locale.
        sys.stdout.buffer.write(write_role_file(policies).encode())


def _text(flag: str, texts: Sequence[str] | None) -> str | None:
    if not texts:
        return None
    with blaming(flag):
        check_not_empty(joined(texts))
    return joined(texts)


async def _roles_and_awaited_agents(operator: Operator) -> tuple[list[RoleStatus], int]:
    return await operator.list_roles(), (await operator.cluster()).awaited_agents


def _rows(role: RoleStatus) -> Iterator[list[str]]:
    """One row for each resource, which is what keeps five kinds of amount within 80 columns."""
    columns = (role.policy.guarantee, role.policy.limit, role.used, role.offered, role.waiting)
    # A terminal is short of room, while a pipe may lead to grep.
    label = role.name.rpartition("/")[2] if sys.stdout.isatty() else role.name
    indented = "  " * role.name.count("/") + label
    start = [indented, f"{role.policy.weight:.7g}", percent(role.share), percent(role.entitlement)]
    for name in sorted({name for amounts in columns for name in amounts}, key=display_order) or [""]:
        yield [*start, name, *(short_amount(name, amounts[name]) if name in amounts else ABSENT for amounts in columns)]
        start = [""] * len(start)
