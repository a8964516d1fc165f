"""Ends what is left of a task whose supervisor died.

Without its subreaper the tree is scattered. Its processes are known by their session, by the sandbox named in their
environment, or by descent from one of those. psutil compares start times before it signals, so a reused id is safe.
"""

import asyncio
import logging
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from evenhand.agent.environment import SANDBOX_VARIABLE
from evenhand.agent.threads import in_thread

# Strangers' children send no signal when they end, and a dying process may have forked.
_LOOK_AGAIN_SECONDS = 0.05
# Any other error, such as having no descriptor left, says nothing about the process.
_GONE_OR_FOREIGN = (psutil.Error, ProcessLookupError, FileNotFoundError, PermissionError)

logger = logging.getLogger(__name__)


async def end_orphans(session_id: int, sandbox: Path) -> None:
    """Returns only after a full search has found nothing."""
    known: set[psutil.Process] = set()
    complained = False
    while True:
        try:
            if not await in_thread(lambda: _kill_round(session_id, sandbox, known)):
                return
        except Exception as error:
            if not complained:
                logger.warning("still trying to end the processes of %s: %r", sandbox, error)
            complained = True
        await asyncio.sleep(_LOOK_AGAIN_SECONDS)


def _kill_round(session_id: int, sandbox: Path, known: set[psutil.Process]) -> bool:
    """Whether any process was still alive."""
    alive = _find(session_id, sandbox, known)
    newcomers = alive - known
    known |= newcomers
    # All are stopped before any is killed: a killed parent would no longer lead to a child that it has just made.
    for process in newcomers:
        with suppress(psutil.Error):
            process.suspend()
    for process in _find(session_id, sandbox, known) if newcomers else alive:
        known.add(process)
        with suppress(psutil.Error):
            process.kill()
    return bool(alive)


def _find(session_id: int, sandbox: Path, known: set[psutil.Process]) -> set[psutil.Process]:
    children: defaultdict[int, list[psutil.Process]] = defaultdict(list)
    members = []
    not_before = _start_time(session_id)
    for pid in psutil.pids():
        with suppress(*_GONE_OR_FOREIGN):
            process = psutil.Process(pid)
            if process.create_time() < not_before:
                continue
            # A zombie with more threads is a process whose first thread has exited.
            if process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1:
                continue
            children[process.ppid()].append(process)
            if (
                process in known
                or os.getsid(pid) == session_id
                or process.environ().get(SANDBOX_VARIABLE) == str(sandbox)
            ):
                members.append(process)
    found = set()
    while members:
        process = members.pop()
        found.add(process)
        members += children.pop(process.pid, ())
    return found


def _start_time(pid: int) -> float:
    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return 0.0
