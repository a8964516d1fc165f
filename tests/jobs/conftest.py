import pytest

from evenhand.client import Operator
from evenhand.frameworks.jobs import Jobs
from evenhand.local import LocalCluster
from evenhand.model import TokenKind
from tests.jobs.sites import Site


@pytest.fixture
async def site(tmp_path):
    async with (
        LocalCluster(resources="cpus:2;mem:1024;ports:[31200-31201]") as cluster,
        Operator(cluster.config) as operator,
    ):
        site = Site(cluster, operator, tmp_path / "jobs")
        site.delegate = await site.config("jobs", TokenKind.DELEGATE)
        async with Jobs(cluster.config) as site.jobs:
            yield site
