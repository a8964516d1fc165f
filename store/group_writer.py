"""Group commit: one thread stores whatever has piled up while it stored the last group."""

import asyncio
import logging
import queue
from collections.abc import Iterator

from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.store.backend import Term
from evenhand.store.records import EncodedChange, not_leader, size_of_record
from evenhand.store.threads import NOW_AND_THEN_SECONDS, PROMPTLY_SECONDS, call_in_loop, in_thread, share_gil

log = logging.getLogger("evenhand.store")

_Writes = list[tuple[EncodedChange, "asyncio.Future[None]"]]


class GroupWriter:
    """Writes for one term, so that no change made under it can land in the next."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self._loop = asyncio.get_running_loop()
        self._this_turn: _Writes = []
        self._handed_over: queue.SimpleQueue[_Writes | None] = queue.SimpleQueue()
        self._unanswered = 0
        self._all_answered: asyncio.Future[None] = self._loop.create_future()
        self.finished = in_thread("writer", self._run, NOW_AND_THEN_SECONDS if term.needs_renewal else None)

    def write(self, change: EncodedChange) -> "asyncio.Future[None]":
        if not self._this_turn:
            # Waking the thread once per turn of the loop keeps a burst cheap and in one group.
            self._loop.call_soon(self._hand_over)
        stored = self._loop.create_future()
        self._this_turn.append((change, stored))
        return stored

    def finish(self) -> None:
        """Has the thread answer the writes in hand and release the term. No write may follow."""
        self._hand_over()
        self._handed_over.put(None)
        share_gil(self.finished, PROMPTLY_SECONDS)

    def _hand_over(self) -> None:
        if not self._this_turn:
            return
        if not self._unanswered:
            self._all_answered = self._loop.create_future()
            share_gil(self._all_answered, PROMPTLY_SECONDS)
        self._unanswered += len(self._this_turn)
        self._handed_over.put(self._this_turn)
        self._this_turn = []

    def _run(self) -> None:
        writes: _Writes = []
        while (more := self._handed_over.get()) is not None:
            writes += more
            if self._handed_over.empty():
                self._store_all(writes)
                writes = []
        self._store_all(writes)
        self._term.release()

    def _store_all(self, writes: _Writes) -> None:
        for group in self._groups(writes):
            self._store(group)

    def _groups(self, writes: _Writes) -> Iterator[_Writes]:
        group: _Writes = []
        key_count = byte_count = 0
        for write in writes:
            change = write[0]
            size = sum(map(size_of_record, change.items()))
            if group and not self._term.fits_one_commit(key_count + len(change), byte_count + size):
                yield group
                group, key_count, byte_count = [], 0, 0
            group.append(write)
            key_count += len(change)
            byte_count += size
        if group:
            yield group

    def _store(self, group: _Writes) -> None:
        merged: EncodedChange = {}
        for change, _ in group:
            merged.update(change)
        error = self._commit(merged)
        if error is not None and error.code is ErrorCode.NOT_STORED and len(group) > 1:
            # Halving ends with each misfit tried alone, yet spares the others a commit apiece.
            middle = len(group) // 2
            self._store(group[:middle])
            self._store(group[middle:])
        else:
            call_in_loop(self._loop, lambda: self._answer(group, error))

    def _commit(self, change: EncodedChange) -> EvenhandError | None:
        if not self._term.is_held:
            return not_leader()
        try:
            self._term.commit(change)
        except EvenhandError as error:
            if error.code is ErrorCode.NOT_STORED:
                return error
            if self._term.is_held:
                log.warning("Giving up the lead: %s", error)
            self._term.release()
            return not_leader(error.message)
        except Exception:
            log.exception("Giving up the lead, because a commit failed in an unforeseen way")
            self._term.release()
            return not_leader()
        return None

    def _answer(self, group: _Writes, error: EvenhandError | None) -> None:
        for _, stored in group:
            if stored.cancelled():
                continue
            if error is None:
                stored.set_result(None)
            else:
                stored.set_exception(error.restated(error.message))
        self._unanswered -= len(group)
        if not self._unanswered:
            self._all_answered.set_result(None)
