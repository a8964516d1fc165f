"""What `--json` prints about jobs, beyond their fields."""

from evenhand.cli.output.json_output import JsonObject, fields_json, to_json, with_jobs
from evenhand.frameworks.jobs import JobDetails, JobStatus
from evenhand.model import TaskOptions


def job_json(job: JobStatus) -> JsonObject:
    return fields_json(job) | {"id": job.id, "waiting": [with_jobs(waiting, [job.name]) for waiting in job.waiting]}


def details_json(details: JobDetails) -> JsonObject:
    spec = details.spec
    more = {"command": spec.command, "preemptible": spec.preemptible, "instances": details.instances}
    return job_json(details.status) | fields_json(spec, TaskOptions) | dict(to_json(more))
