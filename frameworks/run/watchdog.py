"""A process that tears a run's framework down if the run dies, or ends while the master is away.

The master cannot tell a dead run from one whose machine sleeps, and gives both hours. A process beside it can.
"""

import asyncio
import contextlib
import dataclasses
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from evenhand.client import ClientConfig, Operator
from evenhand.model import ErrorCode, EvenhandError

_FINAL = (ErrorCode.NOT_FOUND, ErrorCode.REMOVED, ErrorCode.UNAUTHENTICATED, ErrorCode.FORBIDDEN)
_TRY_AGAIN_SECONDS = 2.0
_ORDERS_VARIABLE = "EVENHAND_RUN_WATCHDOG"
# A shell waits, since Python would cost every run its start and its memory. The end of its input is the run's death.
# No name of ours is in its command line, so `pkill -f evenhand` passes it by.
_SCRIPT = 'read -r _ || exec "$WATCHDOG_PYTHON" -P -m "$WATCHDOG_MODULE"'


@contextlib.contextmanager
def watching(config: ClientConfig, framework_id: str, seconds: float, has_tasks: Callable[[], bool]) -> Iterator[None]:
    """The watchdog tries for `seconds`. It is called off if the block ends with no task left."""
    orders = json.dumps([dataclasses.asdict(config), framework_id, seconds])
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd=os.sep,
        env={**os.environ, _ORDERS_VARIABLE: orders, "WATCHDOG_PYTHON": sys.executable, "WATCHDOG_MODULE": __name__},
        start_new_session=True,
    )
    assert watchdog.stdin is not None
    try:
        yield
    finally:
        if has_tasks():
            watchdog.stdin.close()
        else:
            watchdog.communicate(b"\n")


async def _tear_down(config: ClientConfig, framework_id: str, seconds: float) -> None:
    give_up_at = time.monotonic() + seconds
    async with Operator(config) as operator:
        while time.monotonic() < give_up_at:
            try:
                return await operator.teardown_framework(framework_id)
            except EvenhandError as error:
                if error.code in _FINAL:
                    return
            await asyncio.sleep(_TRY_AGAIN_SECONDS)


if __name__ == "__main__":
    _config, _framework_id, _seconds = json.loads(os.environ[_ORDERS_VARIABLE])
    asyncio.run(_tear_down(ClientConfig(**_config), _framework_id, _seconds))
