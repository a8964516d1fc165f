"""Real processes on declared GPUs, of which the script takes one for broken."""

import contextlib

import pytest

from evenhand.client import Operator
from evenhand.frameworks.jobs import Jobs, JobSpec, JobState
from evenhand.local import LocalCluster
from evenhand.model import Resources, TokenKind
from tests.jobs.sites import SMALL, Site, state_of


@contextlib.asynccontextmanager
async def jobs_on(gpus, tmp_path):
    async with LocalCluster(resources=f"cpus:2;mem:1024;gpus:{gpus}") as cluster, Operator(cluster.config) as operator:
        site = Site(cluster, operator, tmp_path / "jobs")
        site.delegate = await site.config("jobs", TokenKind.DELEGATE)
        async with site.server(), Jobs(cluster.config) as jobs:
            yield jobs


async def outcome(jobs, script, gpus, **settings):
    await jobs.submit(JobSpec("work", script, retries=1, resources=SMALL + Resources.of(gpus=gpus), **settings))
    return await state_of(jobs, "work", JobState.FINISHED, JobState.FAILED)


@pytest.mark.parametrize("gpus", [1, 0.5])
async def test_with_one_of_two_gpus_broken_a_job_of_24_tasks_with_one_retry_finishes_whole(tmp_path, gpus):
    async with jobs_on(2, tmp_path) as jobs:
        details = await outcome(jobs, '[ "$CUDA_VISIBLE_DEVICES" = 1 ] && sleep 0.1', gpus, instances=24)
    assert (details.status.state, details.status.finished) == (JobState.FINISHED, 24)
    assert max(each.launches for each in details.instances) == 2


async def test_with_only_one_gpu_the_retry_runs_on_it(tmp_path):
    async with jobs_on(1, tmp_path) as jobs:
        details = await outcome(jobs, '[ "$CUDA_VISIBLE_DEVICES:$EVENHAND_TASK_ATTEMPT" = 0:2 ]', 1, instances=2)
    assert (details.status.state, [each.launches for each in details.instances]) == (JobState.FINISHED, [2, 2])
