"""Client libraries from PyPI, unchanged, launch real tasks."""

import queue
import threading

import pytest

from evenhand.local import LocalCluster
from tests.mesos.framework import TIMEOUT_SECONDS, task_info


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(resources="cpus:2;mem:512", mesos_port=0) as cluster:
        yield cluster


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("package", ["mesoshttp", "avmesos"])
def test_a_client_runs_kills_and_hears_of_a_refusal(cluster, package, tmp_path):
    module = pytest.importorskip(f"{package}.client", reason=f"{package} is not installed")
    client = module.MesosClient([cluster.mesos_url], frameworkName=package, max_reconnect=1)
    client.set_credentials("admin", cluster.config.token)
    client.set_role("ads")
    tasks = [
        task_info("größe", f"echo done > {tmp_path}/out"),
        task_info("long", "sleep 600"),
        task_info("docker", f"touch {tmp_path}/ran", container={"type": "DOCKER", "docker": {"image": "alpine"}}),
    ]
    endings = queue.Queue()

    def on_offers(offers):
        for offer in offers:
            if tasks:
                offer.accept([task | {"agent_id": offer.get_offer()["agent_id"]} for task in tasks])
                tasks.clear()
            else:
                offer.decline()

    def on_update(update):
        status = update["status"]
        if status["state"] != "TASK_RUNNING":
            endings.put((status["task_id"]["value"], status["state"]))
        elif status["task_id"]["value"] == "long":
            client.get_driver().kill(status["agent_id"]["value"], "long")

    client.on("OFFERS", on_offers)
    client.on("UPDATE", on_update)
    thread = threading.Thread(target=client.register, daemon=True)
    thread.start()
    try:
        states = dict(endings.get(timeout=TIMEOUT_SECONDS) for _ in range(3))
    finally:
        driver = client.get_driver()
        client.tearDown()
        driver.tearDown()
        thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()
    assert states == {"größe": "TASK_FINISHED", "long": "TASK_KILLED", "docker": "TASK_ERROR"}
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out", "done\n")]
