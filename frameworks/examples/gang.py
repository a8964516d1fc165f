"""Runs copies of a shell command as a gang: they start together, and the master stops them all if one fails."""

import argparse
import asyncio
import sys

from evenhand.client import Framework
from evenhand.model import Demand, EvenhandError, Offer, Resources, TaskSpec, TaskState, TaskUpdate, Waiting

SHAPE = Resources.of(cpus=1, mem=128)


async def run(command: str, count: int, per_agent: int, role: str) -> int:
    # The port of rank 0 is where they meet: each task finds it in $EVENHAND_GANG_ADDRESS.
    gang = Demand("gang", SHAPE, count=count, ports=1, gang=True, per_agent=per_agent)
    tasks = [TaskSpec(f"rank-{rank}", command, SHAPE, ports=1) for rank in range(count)]
    endings: list[TaskState] = []
    async with Framework("gang-example", roles=[role]) as framework:
        await framework.request([gang])
        while len(endings) < count:
            match event := await anext(framework):
                case Waiting():
                    print(event.summary)
                case Offer():
                    print("offered", ", ".join(f"{place.tasks} on {place.agent_id}" for place in event.gang))
                    await framework.accept(event, tasks)
                case TaskUpdate() if event.state.is_terminal:
                    print(f"{event.task_id} {event.state.value}: {event.message or event.reason.value}")
                    endings.append(event.state)
            if endings == [TaskState.DROPPED] * count:  # none started: ask again
                endings.clear()
                await framework.request([gang])
    return int(any(state is not TaskState.FINISHED for state in endings))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", metavar="COMMAND")
    parser.add_argument("--count", type=int, default=2)
    parser.add_argument("--per-agent", type=int, default=0)
    parser.add_argument("--role", default="*")
    try:
        sys.exit(asyncio.run(run(**vars(parser.parse_args()))))
    except EvenhandError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
