"""The workload and the policies that the flags of `evenhand simulate` describe."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from evenhand.allocator import Allocator
from evenhand.allocator.state.role_changes import check_against_cluster
from evenhand.cli.files.role_file import read_role_file
from evenhand.cli.files.role_imports.imported import RoleFile
from evenhand.cli.options import blaming, joined
from evenhand.cli.output.text import inform, warn
from evenhand.master import MasterSettings
from evenhand.model import AgentSpec, EvenhandError, Resources, RolePolicy
from evenhand.model.checks import YEAR_SECONDS
from evenhand.model.errors import invalid, quoted
from evenhand.model.phrases import many
from evenhand.model.roles import DEFAULT_POLICY
from evenhand.simulator.report.words import some
from evenhand.simulator.simulation.outcome import OfferStyle, Policy
from evenhand.simulator.workload import Workload

_MOST_RUNS = 4
_MOST_TASKS = 5_000_000


def read_policies(
    files: Sequence[Path], styles: Sequence[OfferStyle], settings: MasterSettings
) -> tuple[list[Policy], list[str]]:
    """Each file with each style, and notes on how the files were read."""
    files, styles = list(dict.fromkeys(files)), list(dict.fromkeys(styles))
    if (runs := max(1, len(files)) * len(styles)) > _MOST_RUNS:
        raise invalid("--roles", f"that makes {runs} runs, and at most {_MOST_RUNS} can stand side by side")
    names = Counter(file.name for file in files)
    trees: dict[str, Mapping[str, RolePolicy]] = {} if files else {"": {}}
    policies, notes = [], list[str]()
    for file in files:
        name, read = file.name if names[file.name] == 1 else str(file), read_role_file(file)
        trees[name] = _roles_in(file, read)
        notes += _notes_on(name, read)
    for (name, roles), style in itertools.product(trees.items(), styles):
        is_style_named = len(styles) > 1 or style is OfferStyle.CLASSIC
        parts = filter(None, (name, style.value if is_style_named else ""))
        policies.append(Policy(", ".join(parts) or "equal weights", roles, style, settings))
    return policies, notes


def machines_of(file: Path | None, agents: int | None, texts: Sequence[str] | None) -> Path | list[AgentSpec] | None:
    if file is not None and (agents or texts):
        raise invalid("--machines", "cannot be combined with --agents or --resources")
    if not texts:
        if agents:
            raise invalid("--agents", "needs --resources, such as 'cpus:32;mem:256Gi'")
        return file
    with blaming("--resources"):
        if not (resources := Resources.parse(joined(texts))).flattened().scalars:
            raise invalid("", "must hold an amount of something, such as cpus")
        return [AgentSpec(f"agent-{number + 1}", resources) for number in range(agents or 1)]


def adjusted(workload: Workload, compress: float, preemptible: Sequence[str], policies: Sequence[Policy]) -> Workload:
    if (tasks := sum(task.launches for task in workload.tasks)) > _MOST_TASKS:
        raise invalid("", f"the workload has {tasks:,} tasks, and the maximum is {_MOST_TASKS:,}: replay a part of it")
    if endless := sum(task.copies for task in workload.tasks if task.duration > YEAR_SECONDS):
        warn(f"the duration of {many(endless, 'task')} is over a year; a long wait behind one is slow to replay")
    known = set(workload.roles)
    for role in dict.fromkeys(preemptible):
        if role not in known:
            raise invalid("--preemptible", f"no task is in the role {quoted(role)}; they are in {some(known)}")
        workload = workload.with_preemptible(role)
    workload = workload.with_notes(note for policy in policies for note in _remarks_on(policy, workload, known))
    return workload if compress == 1 else workload.compressed(compress)


def _roles_in(file: Path, read: RoleFile) -> Mapping[str, RolePolicy]:
    for each in read.dropped:
        inform(f"not carried over from {file}: {each}")
    roles = {change.name: change.applied_to(DEFAULT_POLICY) for change in read.changes}
    try:
        Allocator().check_policies(roles, force=True)
    except EvenhandError as error:
        raise invalid("", f"{file}: {error}") from None
    return roles


def _notes_on(name: str, read: RoleFile) -> Iterator[str]:
    if read.dialect:
        rest = "no role has a guarantee or a limit" if read.sets_weights else "all weights are 1"
        yield (
            f"{name} is read as {read.dialect}, which sets only some settings. `role apply` would keep a cluster's "
            f"others, but here {rest}, and roles that it does not name have no settings."
        )
    yield from (f"In {name}, {note}." for note in read.notes)


def _remarks_on(policy: Policy, workload: Workload, known: set[str]) -> Iterator[str]:
    """What would make a run mean something else than its reader thinks."""
    if idle := policy.roles.keys() - known:
        yield f"There are settings for {some(idle)}, without tasks. Tasks are in {some(known)}."
    named = {name for each in policy.roles.values() for name in (*each.limit, *each.member_limit, *each.guarantee)}
    if unknown := named - workload.total.keys():
        yield f"{policy.name} names {some(unknown)}, which no machine has."
    try:
        check_against_cluster({}, policy.roles, workload.total, lambda _: {})
    except EvenhandError as error:
        yield f"A master would refuse {policy.name}: {error}."
    if policy.offers is OfferStyle.CLASSIC and any(task.preemptible for task in workload.tasks):
        yield "With classic offers no task is preemptible."
    if policy.offers is OfferStyle.CLASSIC and any(task.owner for task in workload.tasks):
        yield "With classic offers all tasks of a role have one owner."
    if policy.offers is OfferStyle.CLASSIC and any(task.gang for task in workload.tasks):
        yield "With classic offers there are no gangs: their members start independently, and each counts as a task."
