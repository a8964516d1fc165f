"""What a dry run of a change of roles prints, as text and as JSON."""

from collections.abc import Iterable, Mapping, Sequence

from evenhand.cli.jobs.names import JobNames
from evenhand.cli.output.json_output import (
    JsonObject,
    to_json,
    with_jobs,
)
from evenhand.cli.output.text import say, short_amounts, warn
from evenhand.cli.output.why_text import named_jobs
from evenhand.model import DemandPreview, OfferStatus, RolePolicy, RolesPreview, TaskStatus
from evenhand.model.phrases import counted

_SHOWN = 20


def print_preview(preview: RolesPreview, names: JobNames) -> None:
    offers, tasks = len(preview.rescinded) + preview.more_rescinded, len(preview.evicted) + preview.more_evicted
    sections = (
        (f"would rescind {counted(offers, 'offer')}", list(map(_offer, preview.rescinded)), preview.more_rescinded),
        (f"would evict {counted(tasks, 'task')}", list(map(_task, preview.evicted)), preview.more_evicted),
        ("would stop fitting", _summaries(preview.stopping, names), preview.more_stopping),
        ("would start fitting", _summaries(preview.starting, names), preview.more_starting),
    )
    for title, lines, more in sections:
        if lines:
            say(f"{title}:")
            for line in lines[:_SHOWN]:
                say(f"  {line}")
            if left_out := more + len(lines[_SHOWN:]):
                say(f"  and {left_out} more")
    if preview.cut_short:
        warn("note: the master stopped before the end: the offers are exact, but evictions and demand are not")
    elif preview.changed and not any(lines for _, lines, _ in sections):
        say("no offer, task or waiting demand would be affected now")


def preview_json(
    differences: Mapping[str, tuple[RolePolicy | None, RolePolicy | None]], preview: RolesPreview, names: JobNames
) -> JsonObject:
    return {
        "roles": [{"name": name, "before": before, "after": after} for name, (before, after) in differences.items()],
        **to_json(preview),
        "stopping": [with_jobs(each, names.of(each)) for each in preview.stopping],
        "starting": [with_jobs(each, names.of(each)) for each in preview.starting],
    }


def _summaries(demand: Iterable[DemandPreview], names: JobNames) -> Sequence[str]:
    return [_summary(each, names.of(each)) for each in demand]


def _summary(preview: DemandPreview, jobs: Sequence[str]) -> str:
    framework = f"Framework {preview.framework_name!r}"
    return preview.summary.replace(framework, named_jobs(jobs), 1) if jobs else preview.summary


def _offer(status: OfferStatus) -> str:
    offer = status.offer
    whose = f"framework {status.framework_name!r} in role {offer.role}"
    return f"{offer.id} to {whose}: {short_amounts(offer.resources.scalars)} on {offer.agent_id}"


def _task(task: TaskStatus) -> str:
    whose, amounts = f"framework {task.framework_name!r} in role {task.role}", task.resources.flattened().scalars
    return f"{task.update.task_id!r} of {whose}: {short_amounts(amounts)} on {task.update.agent_id}"
