"""What `--json` prints about jobs. Scripts rely on these keys, so add to them but never rename or remove one."""

from evenhand.cli.output.json_output import JsonObject, resources_json, waiting_json
from evenhand.frameworks.jobs import InstanceStatus, JobDetails, JobPlan, JobStatus, UpdateStatus


def job_json(job: JobStatus) -> JsonObject:
    return {
        "name": job.name,
        "number": job.number,
        "id": job.id,
        "kind": job.kind.value,
        "role": job.role,
        "owner": job.owner,
        "state": job.state.value,
        "version": job.version,
        "count": job.instances,
        "running": job.running,
        "pending": job.pending,
        "available": job.available,
        "finished": job.finished,
        "failed": job.failed,
        "killed": job.killed,
        "submitted_at": job.submitted_at,
        "ended_at": job.ended_at,
        "update": job.update and _update(job.update),
        "blocked": job.blocked or None,
        "notes": list(job.notes),
        "waiting": [waiting_json(waiting, [job.name]) for waiting in job.waiting],
    }


def details_json(details: JobDetails) -> JsonObject:
    command = details.spec.command
    return {
        **job_json(details.status),
        "command": command if isinstance(command, str) else list(command),
        "resources": resources_json(details.status.resources),
        "preemptible": details.spec.preemptible,
        "instances": [_instance(instance) for instance in details.instances],
    }


def plan_json(plan: JobPlan) -> JsonObject:
    return {
        "changed": plan.changed,
        "differences": list(plan.differences),
        "add": plan.add.spans,
        "replace": plan.replace.spans,
        "remove": plan.remove.spans,
        "keep": plan.keep.spans,
        "notes": list(plan.notes),
    }


def _update(update: UpdateStatus) -> JsonObject:
    return {
        "id": update.id,
        "state": update.state.value,
        "from_version": update.from_version,
        "to_version": update.to_version,
        "total": update.total,
        "done": update.done,
        "working": update.working,
        "parked": update.parked,
        "failed": update.failed,
        "min_available": update.min_available,
        "started_at": update.started_at,
        "ended_at": update.ended_at,
        "summary": update.summary,
        "message": update.message or None,
    }


def _instance(instance: InstanceStatus) -> JsonObject:
    return {
        "index": instance.index,
        "state": instance.state.value,
        "version": instance.version,
        "launches": instance.launches,
        "task_id": instance.task_id or None,
        "launch_id": instance.launch_id or None,
        "agent_id": instance.agent_id or None,
        "hostname": instance.hostname or None,
        "ports": list(instance.ports),
        "resources": resources_json(instance.resources),
        "healthy": instance.healthy,
        "started_at": instance.started_at,
        "exit_code": instance.exit_code,
        "message": instance.message or None,
    }
