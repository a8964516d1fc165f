import pytest

from tests.etcd_server import EtcdServer
from tests.faults.cluster import Cluster

_LOG_LINES_SHOWN = 40


@pytest.fixture
def cluster(tmp_path):
    """Not yet started. pytest shows the ends of its logs if the test fails."""
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
    for process in cluster.processes:
        print(f"--- {process.name}", *process.log.splitlines()[-_LOG_LINES_SHOWN:], sep="\n")


@pytest.fixture
def etcd():
    with EtcdServer() as server:
        yield server
