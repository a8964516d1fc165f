"""`evenhand role`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from evenhand.cli.calling import call_master
from evenhand.cli.json_output import policy_json, print_json, role_json
from evenhand.cli.options import JsonFlag, MasterFlag, blaming, joined, naming_flags
from evenhand.cli.role_file import VERSION, format_weight, parse_setting, read_role_file, write_role_file
from evenhand.cli.role_imports.imported import RoleFile
from evenhand.cli.tables import print_table
from evenhand.cli.text import ABSENT, say, warn
from evenhand.client import Operator
from evenhand.model import RoleChange, RolePolicy, RoleStatus, format_amounts
from evenhand.model.amounts import SCALAR_NAMES, display_order
from evenhand.model.errors import quoted
from evenhand.model.phrases import counted, percent, short_amount

app = typer.Typer(name="role", help="See and change weights, guarantees and limits.")

RoleName = Annotated[str, typer.Argument(metavar="NAME", help="A role, such as eng or eng/web.")]
ForceFlag = Annotated[
    bool, typer.Option("--force", help="Allow a limit below present use, or guarantees beyond the cluster.")
]

_HEADERS = ("ROLE", "WEIGHT", "SHARE", "ENTITLED", "", "GUARANTEE", "LIMIT", "USED", "OFFERED", "WAITING")


@app.command("list")
def list_roles(as_json: JsonFlag = False, master: MasterFlag = None) -> None:
    """Show the role tree: what each may have, holds and waits for."""
    roles, awaited_agents = call_master(master, _roles_and_awaited_agents)
    on_hold = _under_a_limit(roles) if awaited_agents else set()
    if as_json:
        print_json([role_json(role, on_hold=role.name in on_hold) for role in roles])
        return
    print_table(_HEADERS, (row for role in roles for row in _rows(role)), right={*_HEADERS} - {"ROLE", ""})
    if awaited_agents:
        hold = "roles under a limit are on hold, since " if on_hold else ""
        agents = counted(awaited_agents, "awaited agent")
        warn(f"note: {hold}what runs on {agents} is not known yet; see `evenhand agent list`")


@app.command("set")
def set_role(
    name: RoleName,
    weight: Annotated[float | None, typer.Option(metavar="W", help="Its weight among its siblings.")] = None,
    limit: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="The whole limit, such as 'cpus:8;gpus:0', or none.")
    ] = None,
    guarantee: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="The whole guarantee, such as 'cpus:2', or none.")
    ] = None,
    force: ForceFlag = False,
    master: MasterFlag = None,
) -> None:
    """Create or change one role. What is not given stays."""
    with naming_flags(weight="--weight"):
        change = RoleChange(name, weight, _read_amounts("--guarantee", guarantee), _read_amounts("--limit", limit))
    call_master(master, lambda operator: _update(operator, [change], replace_all=False, force=force))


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
    force: ForceFlag = False,
    master: MasterFlag = None,
) -> None:
    """Set roles from a file, all or nothing.

    TOML sets the whole tree: roles that it leaves out lose their settings.
    A file of Mesos or YuniKorn changes only the quota, or the weights, of the roles that it names.
    """
    read = read_role_file(file)
    if read.dialect:
        call_master(master, lambda operator: _import(operator, read, force=force))
    else:
        call_master(master, lambda operator: _update(operator, read.changes, replace_all=True, force=force))


@app.command("export")
def export_roles(as_json: JsonFlag = False, master: MasterFlag = None) -> None:
    """Print the tree as a file for `role apply`."""
    policies = call_master(master, _configured_policies)
    if as_json:
        print_json({"version": VERSION, "roles": {name: policy_json(policy) for name, policy in policies.items()}})
    else:
        # TOML is UTF-8 whatever the locale.
        sys.stdout.buffer.write(write_role_file(policies).encode())


def _read_amounts(flag: str, texts: Sequence[str] | None) -> dict[str, int] | None:
    with blaming(flag):
        return parse_setting(joined(texts)) if texts else None


async def _roles_and_awaited_agents(operator: Operator) -> tuple[list[RoleStatus], int]:
    return _in_tree_order(await operator.list_roles()), (await operator.cluster()).awaited_agents


def _under_a_limit(roles_in_tree_order: Sequence[RoleStatus]) -> set[str]:
    names: set[str] = set()
    for role in roles_in_tree_order:
        if role.policy.limit or role.name.rpartition("/")[0] in names:
            names.add(role.name)
    return names


async def _configured_policies(operator: Operator) -> dict[str, RolePolicy]:
    return {role.name: role.policy for role in _in_tree_order(await operator.list_roles()) if role.configured}


async def _import(operator: Operator, read: RoleFile, *, force: bool) -> None:
    sets, keeps = ("weight", "guarantees and limits") if read.sets_weights else ("guarantee and limit", "weights")
    roles = counted(len(read.changes), "role")
    warn(f"note: read as {read.dialect}: sets the {sets} of {roles}; {keeps}, and all other roles, stay as they are")
    for note in read.notes:
        warn(f"note: {note}")
    for each in read.dropped:
        warn(f"not carried over: {each}")
    await _update(operator, read.changes, replace_all=False, force=force)
    named = {change.name for change in read.changes}
    for name, policy in (await _configured_policies(operator)).items():
        if name not in named and (policy.weight != 1 if read.sets_weights else policy.guarantee or policy.limit):
            say(f"kept {name}, which the file does not name: {_described(policy)}")


async def _update(operator: Operator, changes: Sequence[RoleChange], *, replace_all: bool, force: bool) -> None:
    before = await _configured_policies(operator)
    in_cluster = (await operator.cluster()).total
    result = await operator.update_roles(changes, replace_all=replace_all, force=force)
    after = {change.name: change.applied_to(before.get(change.name, RolePolicy())) for change in changes}
    lines = list(_differences(before, after))
    if replace_all:
        lines += [f"dropped {name}: had {_described(policy)}" for name, policy in before.items() if name not in after]
    if result.rescinded_offers:
        lines.append(f"rescinded {counted(result.rescinded_offers, 'offer')}")
    for line in lines or ["nothing changed"]:
        say(line)
    named = {name for change in changes for name in (*(change.limit or ()), *(change.guarantee or ()))}
    for name in sorted(named - {*SCALAR_NAMES, *in_cluster}):
        warn(f"warning: no agent has a resource named {quoted(name)}: check its spelling")


def _differences(before: Mapping[str, RolePolicy], after: Mapping[str, RolePolicy]) -> Iterator[str]:
    for name, policy in after.items():
        if name not in before:
            yield f"added {name}: {_described(policy)}"
        elif policy != before[name]:
            old, new = _settings(before[name]), _settings(policy)
            moves = [f"{key} {old[key]} -> {new[key]}" for key in new if old[key] != new[key]]
            yield f"changed {name}: {', '.join(moves)}"


def _settings(policy: RolePolicy) -> dict[str, str]:
    return {
        "weight": format_weight(policy.weight),
        "guarantee": format_amounts(policy.guarantee) or "none",
        "limit": format_amounts(policy.limit) or "none",
    }


def _described(policy: RolePolicy) -> str:
    return ", ".join(f"{key} {text}" for key, text in _settings(policy).items() if text != "none")


def _in_tree_order(roles: Sequence[RoleStatus]) -> list[RoleStatus]:
    return sorted(roles, key=lambda role: role.name.split("/"))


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
