"""Durable batch jobs, and services with rolling updates: their client, their server and its scheduler."""

from evenhand.frameworks.jobs.client import Applied, Jobs
from evenhand.frameworks.jobs.spec import JobKind, JobSpec, UpdatePolicy
from evenhand.frameworks.jobs.status import (
    InstanceState,
    InstanceStatus,
    JobDetails,
    JobPlan,
    JobState,
    JobStatus,
    UpdateState,
    UpdateStatus,
)

__all__ = [
    "Applied",
    "InstanceState",
    "InstanceStatus",
    "JobDetails",
    "JobKind",
    "JobPlan",
    "JobSpec",
    "JobState",
    "JobStatus",
    "Jobs",
    "UpdatePolicy",
    "UpdateState",
    "UpdateStatus",
]
