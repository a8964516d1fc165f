"""Finds out whether a replacing launch can start, before the task that it replaces is killed for it."""

import asyncio
import logging
import os
import subprocess
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress

from evenhand.agent.core import Refused, SetupFailed, StartFailed
from evenhand.agent.isolation.users import Credentials, Users
from evenhand.agent.runtime.spawn import PYTHON, python_environment
from evenhand.agent.runtime.status import folder_failure, refusal_failure
from evenhand.agent.threads import in_thread
from evenhand.model import EvenhandError
from evenhand.model.agent_messages import Forget, KillLaunch, Launch, ReadLog, WriteInput

LaunchOrder = Launch | KillLaunch | Forget | ReadLog | WriteInput

_PATIENCE_SECONDS = 10.0
_CONCURRENT_VETTINGS = 4
# Enough for a record and a task's folder.
_ROOM_BYTES = 64 * 1024
# Only trying tells whether a user may enter a folder, and a process can be left behind on a mount that hangs.
_ENTER_FOLDER = """
import os, sys
folder, *ids = sys.argv[1:]
if ids:
    user, group, *further_groups = map(int, ids)
    os.setgroups(further_groups)
    os.setresgid(group, group, group)
    os.setresuid(user, user, user)
try:
    os.chdir(folder)
except OSError as error:
    print(error.errno)
"""

logger = logging.getLogger(__name__)


class Vetter:
    def __init__(self, users: Users) -> None:
        self._users = users
        self._slots = asyncio.Semaphore(_CONCURRENT_VETTINGS)

    async def vet(self, launch: Launch) -> StartFailed | SetupFailed | None:
        try:
            async with self._slots, asyncio.timeout(_PATIENCE_SECONDS):
                credentials = await in_thread(lambda: self._admit(launch))
                return await _try_folder(launch.task.cwd, credentials) if launch.task.cwd else None
        except TimeoutError:
            return SetupFailed(f"its user and working folder could not be checked within {_PATIENCE_SECONDS:g} s")
        except EvenhandError as refusal:
            return refusal_failure(refusal)
        except OSError as error:
            return SetupFailed(str(error))
        except Exception as error:
            logger.exception("failed to vet launch %r", launch.launch_id)
            return SetupFailed(repr(error))

    def _admit(self, launch: Launch) -> Credentials | None:
        _, credentials = self._users.admit(launch.user)
        with tempfile.TemporaryFile(dir=self._users.tasks) as room:
            room.write(bytes(_ROOM_BYTES))
        return credentials


async def _try_folder(folder: str, credentials: Credentials | None) -> StartFailed | SetupFailed | None:
    ids = () if credentials is None else (*credentials[:2], *credentials[2])
    command: list[str | bytes] = [*PYTHON, "-c", _ENTER_FOLDER, folder.encode(), *map(str, ids)]
    process = await asyncio.create_subprocess_exec(
        *command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=python_environment(),
        cwd=os.sep,
        start_new_session=True,
    )
    try:
        number, _ = await process.communicate()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    if process.returncode:
        return SetupFailed(f"the check of its working folder exited with {process.returncode}")
    return folder_failure(folder, int(number)) if number else None


class OrderGate:
    """Holds a replacing launch back while it is vetted, with all later orders about either task. Others pass."""

    def __init__(
        self,
        vet: Callable[[Launch], Awaitable[StartFailed | SetupFailed | None]],
        deliver: Callable[[LaunchOrder | Refused], None],
    ) -> None:
        self._vet = vet
        self._deliver = deliver
        self.held: set[asyncio.Task[None]] = set()
        self._last_held: dict[str, asyncio.Task[None]] = {}

    def take(self, order: LaunchOrder) -> None:
        replaces = order.task.replaces if isinstance(order, Launch) else ""
        if not replaces and order.launch_id not in self._last_held:
            self._deliver(order)
            return
        launch_ids = {order.launch_id, replaces or order.launch_id}
        earlier = [self._last_held[each] for each in launch_ids if each in self._last_held]
        held = asyncio.create_task(self._pass_on(order, earlier))
        self.held.add(held)
        self._last_held |= dict.fromkeys(launch_ids, held)
        held.add_done_callback(lambda _: self._release(held, launch_ids))

    async def _pass_on(self, order: LaunchOrder, earlier: "list[asyncio.Task[None]]") -> None:
        if earlier:
            await asyncio.wait(earlier)
        if isinstance(order, Launch) and order.task.replaces and (failure := await self._vet(order)):
            self._deliver(Refused(order, failure))
        else:
            self._deliver(order)

    def _release(self, held: "asyncio.Task[None]", launch_ids: set[str]) -> None:
        self.held.remove(held)
        for launch_id in launch_ids:
            if self._last_held.get(launch_id) is held:
                del self._last_held[launch_id]
