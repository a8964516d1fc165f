"""The jobs' store, and whether it takes changes."""

import asyncio
import contextlib

from evenhand.frameworks.jobs import storage
from evenhand.model import ErrorCode, EvenhandError
from evenhand.store import Change, Store
from evenhand.store.interface import MAX_VALUE_BYTES
from evenhand.wire.backoff import delays

# Beyond the change that failed. With less to spare, the next change would fail again.
_SPARE_BYTES = 64 * 1024


class DiskFullError(EvenhandError):
    """The jobs' own store refused a change, and not the master's."""


class Disk:
    """The writer of the store. `trouble` is empty unless changes cannot be stored."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.trouble = ""
        self._address = ""
        self._could_lead = False
        self._needed_bytes = 0
        self._probing = asyncio.Lock()
        self._recovered = asyncio.Event()

    async def lead(self, address: str) -> None:
        """A folder on a full disk may be fit to read, but not to lead."""
        self._address, self._could_lead = address, False
        try:
            await self.store.lead(address)
        except EvenhandError as error:
            if error.code is not ErrorCode.UNAVAILABLE:
                raise
            self._fail(error)
        else:
            self._could_lead = True

    async def write(self, change: Change) -> None:
        try:
            await self.store.write(change)
        except EvenhandError as error:
            if error.code is not ErrorCode.NOT_STORED:
                raise
            if not self.trouble:
                self._needed_bytes = sum(len(key) + len(value or b"") for key, value in change.items())
            self._fail(error)
            raise self._refusal() from None

    async def check(self) -> None:
        """Raises unless changes can be stored, which it tries afresh if they could not."""
        if not self.trouble:
            return
        async with self._probing:
            if self.trouble and not self._could_lead:
                await self.lead(self._address)
                if not self._could_lead:
                    raise self._refusal()
            if self.trouble:
                for change in storage.probe(min(self._needed_bytes + _SPARE_BYTES, MAX_VALUE_BYTES)):
                    await self.write(change)
                self.trouble = ""
                self._recovered.set()

    async def until_recovered(self) -> None:
        pauses = delays()
        while self.trouble:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(next(pauses)):
                    await self._recovered.wait()
            with contextlib.suppress(DiskFullError):
                await self.check()

    def _fail(self, error: EvenhandError) -> None:
        self.trouble = f"the jobs framework cannot write to its disk: {error.message}"
        self._recovered.clear()

    def _refusal(self) -> DiskFullError:
        return DiskFullError(ErrorCode.NOT_STORED, self.trouble)
