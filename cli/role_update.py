"""Sends changes of roles, for real or as a dry run, and says what differs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from evenhand.cli.calling import read_client_config
from evenhand.cli.files.role_file import format_weight
from evenhand.cli.files.role_imports.imported import RoleFile
from evenhand.cli.jobs.names import JobNames
from evenhand.cli.output.json_output import print_json
from evenhand.cli.output.text import say, warn
from evenhand.cli.role_preview import preview_json, print_preview
from evenhand.client import Operator
from evenhand.model import RoleChange, RolePolicy, format_amounts
from evenhand.model.amounts import SCALAR_NAMES
from evenhand.model.errors import invalid, quoted
from evenhand.model.phrases import counted

_PAST_TENSE = {"add": "added", "change": "changed", "drop": "dropped", "keep": "kept"}


@dataclass(frozen=True, slots=True)
class RoleUpdate:
    force: bool
    dry_run: bool
    as_json: bool
    master: str | None

    def __post_init__(self) -> None:
        if self.as_json and not self.dry_run:
            raise invalid("--json", "needs --dry-run")

    async def apply_file(self, operator: Operator, read: RoleFile, *, prune: bool) -> None:
        if read.dialect:
            _describe_import(read, prune)
        named = {change.name for change in read.changes}
        others = {
            name: policy
            for name, policy in (await configured_policies(operator)).items()
            if name not in named and (not read.dialect or _cleared(name, read).applied_to(policy) != policy)
        }
        if not prune:
            await self.apply(operator, read.changes, kept=others)
            if others and not (read.dialect or self.as_json):
                say("to drop the roles that the file does not name, add --prune")
        elif read.dialect:
            await self.apply(operator, [*read.changes, *(_cleared(name, read) for name in others)])
        else:
            await self.apply(operator, read.changes, replace_all=True)

    async def apply(
        self,
        operator: Operator,
        changes: Sequence[RoleChange],
        *,
        replace_all: bool = False,
        kept: Mapping[str, RolePolicy] = {},
    ) -> None:
        """`kept` are the roles that a file has left out."""
        changes = [replace(change, check_names=True) for change in changes]
        before = await configured_policies(operator)
        after: dict[str, RolePolicy | None] = {
            change.name: change.applied_to(before.get(change.name, RolePolicy())) for change in changes
        }
        after |= {name: None for name in before if replace_all and name not in after}
        differences = {name: (before.get(name), new) for name, new in after.items() if new != before.get(name)}
        if not self.dry_run:
            result = await operator.update_roles(changes, replace_all=replace_all, force=self.force)
            self._print_differences(differences, kept)
            if result.rescinded_offers:
                say(f"rescinded {counted(result.rescinded_offers, 'offer')}")
        else:
            preview = await operator.preview_roles(changes, replace_all=replace_all, force=self.force)
            names = JobNames(read_client_config(self.master))
            await names.look_up([*preview.stopping, *preview.starting])
            if self.as_json:
                print_json({**preview_json(differences, preview, names), "kept": list(kept)})
            else:
                self._print_differences(differences, kept)
                print_preview(preview, names)
        # The force may have been meant for something else.
        if self.force:
            named = {name for policy in after.values() if policy for name in (*policy.limit, *policy.guarantee)}
            for name in sorted(named - {*SCALAR_NAMES, *(await operator.cluster()).total}):
                warn(f"warning: no agent has a resource named {quoted(name)}: check its spelling")

    def _print_differences(
        self, differences: Mapping[str, tuple[RolePolicy | None, RolePolicy | None]], kept: Mapping[str, RolePolicy]
    ) -> None:
        for name, (old, new) in differences.items():
            if old and new:
                say(f"{self._did('change')} {name}: {', '.join(_moves(old, new))}")
            elif new:
                say(f"{self._did('add')} {name}: {_described(new)}")
            elif old:
                say(f"{self._did('drop')} {name}: {'has' if self.dry_run else 'had'} {_described(old)}")
        if not differences:
            say("nothing would change" if self.dry_run else "nothing changed")
        for name, policy in kept.items():
            say(f"{self._did('keep')} {name}, which the file does not name: {_described(policy)}")

    def _did(self, verb: str) -> str:
        return f"would {verb}" if self.dry_run else _PAST_TENSE[verb]


async def configured_policies(operator: Operator) -> dict[str, RolePolicy]:
    """In the order of the tree, as the master lists them."""
    return {role.name: role.policy for role in await operator.list_roles() if role.configured}


def _describe_import(read: RoleFile, prune: bool) -> None:
    sets, keeps = ("weight", "guarantees and limits") if read.sets_weights else ("guarantee and limit", "weights")
    rest = f" and clears it for all others; {keeps}" if prune else f"; {keeps}, and all other roles,"
    warn(
        f"note: read as {read.dialect}: sets the {sets} of {counted(len(read.changes), 'role')}{rest} stay as they are"
    )
    for note in read.notes:
        warn(f"note: {note}")
    for each in read.dropped:
        warn(f"not carried over: {each}")


def _cleared(name: str, read: RoleFile) -> RoleChange:
    """Takes from a role the settings that such an imported file has."""
    return RoleChange(name, RolePolicy().weight) if read.sets_weights else RoleChange(name, guarantee={}, limit={})


def _moves(before: RolePolicy, after: RolePolicy) -> Iterator[str]:
    old, new = _settings(before), _settings(after)
    return (f"{key} {old[key]} -> {new[key]}" for key in new if old[key] != new[key])


def _settings(policy: RolePolicy) -> dict[str, str]:
    return {
        "weight": format_weight(policy.weight),
        "guarantee": format_amounts(policy.guarantee) or "none",
        "limit": format_amounts(policy.limit) or "none",
    }


def _described(policy: RolePolicy) -> str:
    return ", ".join(f"{key} {text}" for key, text in _settings(policy).items() if text != "none")
