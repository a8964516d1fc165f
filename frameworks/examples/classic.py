"""Runs each shell command as a task, the Mesos way: it is offered whatever is free, and declines what is no use."""

import argparse
import asyncio
import math
import sys

from evenhand.client import Framework
from evenhand.model import EvenhandError, Offer, Resources, TaskSpec, TaskState, TaskUpdate

# A filter hides only offers that are no larger than the one declined, so a long one loses nothing.
REFUSE_SECONDS = 3600


def gpu_places(offer: Offer, task: TaskSpec) -> float:
    """A part of a GPU must fit on one device, so two devices hold two tasks of 0.6 and not three."""
    part = task.resources.scalars.get("gpus", 0) % 1000
    return sum(free // part for free in offer.gpus.values()) if part else math.inf


async def answer(framework: Framework, offer: Offer, waiting: list[TaskSpec]) -> None:
    """Launches as many waiting tasks as the offer holds."""
    free, tasks = offer.resources, list[TaskSpec]()
    while waiting and free.contains(waiting[0].resources) and len(tasks) < gpu_places(offer, waiting[0]):
        tasks.append(waiting.pop(0))
        free -= tasks[-1].resources
    if not tasks:
        print(f"declined {offer.resources} on {offer.hostname}", flush=True)
        reason = f"the next task needs {waiting[0].resources}" if waiting else "no task is waiting"
        await framework.decline(offer, refuse_seconds=REFUSE_SECONDS, reason=reason)
    elif waiting:
        await framework.accept(offer, tasks, refuse_seconds=REFUSE_SECONDS)
    else:
        # Suppressing first keeps the rest of the offer from coming straight back.
        await asyncio.gather(framework.suppress(), framework.accept(offer, tasks))


async def run(commands: list[str], role: str, resources: str) -> int:
    size = Resources.parse(resources)
    waiting = [TaskSpec(f"task-{index}", command, size) for index, command in enumerate(commands)]
    unfinished = {task.id: task for task in waiting}
    failed = False
    async with Framework("classic-example", roles=[role]) as framework:
        async for event in framework:
            if isinstance(event, Offer):
                await answer(framework, event, waiting)
            elif isinstance(event, TaskUpdate) and event.state is TaskState.DROPPED:
                waiting.append(unfinished[event.task_id])
                await framework.revive()
            elif isinstance(event, TaskUpdate) and event.state.is_terminal:
                print(f"{event.state.value}: {unfinished.pop(event.task_id).command}", flush=True)
                failed |= event.state is not TaskState.FINISHED
                if not unfinished:
                    break
    return int(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", metavar="COMMAND")
    parser.add_argument("--role", default="*")
    parser.add_argument("--resources", default="cpus:1;mem:128", help="what each task needs (default: %(default)s)")
    try:
        sys.exit(asyncio.run(run(**vars(parser.parse_args()))))
    except EvenhandError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
