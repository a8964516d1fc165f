"""A comparison as JSON. Scripts rely on these keys, so add to them but never rename or remove one."""

import dataclasses
from collections.abc import Sequence

from evenhand.cli.output.json_output import JsonObject, amounts_json, to_json
from evenhand.simulator.simulation.figures import Comparison, RunFigures, Tally
from evenhand.simulator.simulation.outcome import Cause

_DIGITS = 4


def comparison_json(comparison: Comparison) -> JsonObject:
    workload = comparison.workload
    return {
        "tasks": workload.copies,
        "machines": len(workload.machines),
        "total": amounts_json(workload.total),
        "notes": list(workload.notes),
        "skipped": workload.skipped,
        "seed": comparison.seed,
        "period_seconds": round(comparison.period_seconds, _DIGITS),
        "runs": [_run_json(run) for run in comparison.runs],
    }


def _run_json(run: RunFigures) -> JsonObject:
    timeline = run.timeline
    roles = [
        {
            "name": name,
            **to_json(role.policy),
            **_tally_json(role.tally),
            "share": round(role.share, _DIGITS),
            "entitlement": round(role.entitlement, _DIGITS),
            "timeline": {"share": _series(timeline.shares[name]), "entitlement": _series(timeline.entitlements[name])},
        }
        for name, role in run.roles.items()
    ]
    return {
        "name": run.policy.name,
        "offer_style": run.policy.offers.value,
        **_tally_json(run.tally),
        "offers": run.offers,
        "launches": run.launches,
        "utilization": {name: round(fraction, _DIGITS) for name, fraction in sorted(run.utilisation.items())},
        "stranded_gpus": round(run.stranded_gpus, _DIGITS),
        "finished_after_seconds": round(run.finished_after_seconds, _DIGITS),
        "timeline": {
            "utilization": {name: _series(values) for name, values in sorted(timeline.utilisation.items())},
            "waiting_tasks": _series(timeline.waiting_tasks),
            "stranded_gpus": _series(timeline.stranded_gpus),
        },
        "roles": roles,
    }


def _tally_json(tally: Tally) -> JsonObject:
    waits = tally.waits and {rank: round(each, _DIGITS) for rank, each in dataclasses.asdict(tally.waits).items()}
    return {
        "started": tally.started,
        "never_started": [{**_cause_json(cause), "tasks": tasks} for cause, tasks in tally.never_started.items()],
        "wait_seconds": waits,
        "reasons": [{**_cause_json(cause), "fraction": round(part, _DIGITS)} for cause, part in tally.causes.items()],
        "evictions": tally.evictions,
        "lost_seconds": round(tally.lost_seconds, _DIGITS),
    }


def _cause_json(cause: Cause) -> JsonObject:
    return {"kind": cause.kind.value, "role": cause.role or None, "resource": cause.resource or None}


def _series(values: Sequence[float]) -> list[float]:
    return [round(value, _DIGITS) for value in values]
