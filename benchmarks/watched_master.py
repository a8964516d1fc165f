"""The master's process in a benchmark: the ordinary master, and a clock on its event loop."""

import asyncio
import contextlib
import time
from pathlib import Path
from unittest import mock

from benchmarks.measure import Figures, WrongResult, peak_megabytes, resident_megabytes
from evenhand.master import Master, engine
from evenhand.master.core.events.history import History
from evenhand.master.core.explain.waits import Waits
from evenhand.master.core.state import Cluster
from evenhand.master.core.tokens import Holder
from evenhand.master.tuning import tune_process
from evenhand.model import EvenhandError
from evenhand.wire.config import ClientConfig
from evenhand.workqueue import Lane, WorkQueue

_TICK_SECONDS = 0.01
_RECORDING = ((Cluster, "record"), (History, "add_task"), (Waits, "watch"))


class _OneLane(WorkQueue[engine.Job]):
    def add(self, key: engine.Job, lane: Lane = Lane.FAST) -> None:
        super().add(key, Lane.FAST)


class WatchedMaster:
    async def start(self, folder: Path, one_lane: bool = False) -> tuple[ClientConfig, ClientConfig]:
        """Returns how an admin and how an agent reach it."""
        self._note_refusals()
        self._without_events = contextlib.ExitStack()
        self._master = Master(folder, port=0)
        with mock.patch.object(engine, "WorkQueue", _OneLane if one_lane else WorkQueue):
            await self._master.start()
        tune_process()
        self._longest_stall = 0.0
        self._cpu_seconds = time.process_time()
        self._watcher = asyncio.create_task(self._watch())
        return self._master.config, self._master.agent_config

    async def stop(self) -> None:
        self._watcher.cancel()
        await self._master.stop()

    async def check_nothing_was_refused(self) -> None:
        if self._refusals:
            raise WrongResult(f"the call-rate limit refused {len(self._refusals)} calls: {self._refusals[0]}")

    async def set_recording(self, recording: bool) -> None:
        """Without, the master makes no events and watches no demand. The product has no such switch."""
        self._without_events.close()
        for kind, name in () if recording else _RECORDING:
            self._without_events.enter_context(mock.patch.object(kind, name, lambda *_, **__: None))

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

    def _note_refusals(self) -> None:
        """The SDK repeats its own refused calls in silence, and the figure would then be the limit's."""
        self._refusals: list[str] = []
        admit = Holder.admit

        def admit_or_note(holder: Holder, now: float, calls: int = 1) -> None:
            try:
                admit(holder, now, calls)
            except EvenhandError as refusal:
                self._refusals.append(refusal.message)
                raise

        mock.patch.object(Holder, "admit", admit_or_note).start()

    async def _watch(self) -> None:
        while True:
            # The whole gap counts, since a stall may have begun at its start.
            start = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            self._longest_stall = max(self._longest_stall, time.monotonic() - start)
