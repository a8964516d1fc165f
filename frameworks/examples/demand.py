"""Runs each shell command as a task, by telling the master how many tasks are waiting."""

import argparse
import asyncio
import sys

from evenhand.client import Framework
from evenhand.model import Demand, EvenhandError, Offer, Resources, TaskSpec, TaskState, TaskUpdate

SHAPE = Resources.of(cpus=1, mem=128)


async def run(commands: list[str], role: str) -> int:
    unfinished = {f"task-{index}": command for index, command in enumerate(commands)}
    waiting, failed = list(unfinished), False
    async with Framework("demand-example", roles=[role]) as framework:
        await framework.request([Demand("work", SHAPE, count=len(waiting))])
        async for event in framework:
            if isinstance(event, Offer):
                now, waiting = waiting[: event.entries["work"]], waiting[event.entries["work"] :]
                await framework.accept(event, [TaskSpec(name, unfinished[name], SHAPE) for name in now])
            elif isinstance(event, TaskUpdate) and event.state is TaskState.DROPPED:
                waiting.append(event.task_id)
                await framework.request([Demand("work", SHAPE, count=len(waiting))])
            elif isinstance(event, TaskUpdate) and event.state.is_terminal:
                print(f"{event.state.value}: {unfinished.pop(event.task_id)}")
                failed |= event.state is not TaskState.FINISHED
                if not unfinished:
                    break
    return int(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs="+", metavar="COMMAND")
    parser.add_argument("--role", default="*")
    try:
        sys.exit(asyncio.run(run(**vars(parser.parse_args()))))
    except EvenhandError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
