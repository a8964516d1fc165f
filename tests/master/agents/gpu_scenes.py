"""Agents with devices, and tasks on them."""

import dataclasses

from evenhand.model import Gpu, Resources, TaskSpec
from evenhand.model.agent_messages import ReportedTask


def cards(count, model="T4", memory_mib=15360):
    return [Gpu(str(number), f"GPU-{model}-{number}", model, memory_mib) for number in range(count)]


def gpu_agent(driver, agent_id="a1", gpus=None):
    gpus = cards(2) if gpus is None else gpus
    return driver.agent(agent_id, f"cpus:16;mem:16384;gpus:{len(gpus)}", gpus=gpus, key=agent_id)


def size(gpus):
    return Resources.of(cpus=1, mem=128, gpus=gpus)


def launch(framework, task_id, gpus=1, command="true", avoid=(), **options):
    framework.request(1, size(gpus), entry=task_id, avoid_gpus=avoid)
    [result] = framework.accept(framework.offers(), TaskSpec(task_id, command, size(gpus), **options)).launches
    assert result.error is None, result.error
    return result


def report_on(agent, launch_id, gpus):
    """Has the agent say that the launch is on those devices."""
    agent.receive_launches()
    reported = agent.tasks[launch_id]
    agent.tasks[launch_id] = ReportedTask(dataclasses.replace(reported.launch, gpus=gpus), reported.updates)


def statuses(driver, agent_id="a1"):
    return driver.views.agent(driver.views.find_agent(agent_id)).gpus


def used(driver, agent_id="a1"):
    return [each.used for each in statuses(driver, agent_id)]


def states(driver, agent_id="a1"):
    return [each.state.value for each in statuses(driver, agent_id)]


def gpu_events(driver):
    return [each for each in driver.core.take_events_to_log() if each.kind.startswith("agent.gpu_")]
