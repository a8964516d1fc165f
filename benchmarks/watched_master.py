"""The master's process in a benchmark: the ordinary master, and a clock on its event loop."""

import asyncio
import time
from unittest import mock

from benchmarks.measure import Figures, peak_megabytes, resident_megabytes
from evenhand.master import Master, engine
from evenhand.master.tuning import tune_process
from evenhand.workqueue import Lane, WorkQueue

_TICK_SECONDS = 0.01


class _OneLane(WorkQueue[engine.Job]):
    def add(self, key: engine.Job, lane: Lane = Lane.FAST) -> None:
        super().add(key, Lane.FAST)


class WatchedMaster:
    async def start(self, one_lane: bool = False) -> str:
        self._master = Master(port=0)
        with mock.patch.object(engine, "WorkQueue", _OneLane if one_lane else WorkQueue):
            await self._master.start()
        tune_process()
        self._longest_stall = 0.0
        self._cpu_seconds = time.process_time()
        self._watcher = asyncio.create_task(self._watch())
        return self._master.address

    async def lap(self) -> Figures:
        """CPU time, of all threads, and the longest stall since the last lap."""
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        stall, self._longest_stall = self._longest_stall, 0.0
        return {
            "cpu_seconds": self._cpu_seconds - before,
            "longest_stall_ms": stall * 1000,
            "megabytes": resident_megabytes(),
            "peak_megabytes": peak_megabytes(),
        }

    async def _watch(self) -> None:
        while True:
            # The whole gap counts, since a stall may have begun at its start.
            start = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            self._longest_stall = max(self._longest_stall, time.monotonic() - start)
