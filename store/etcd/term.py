"""Commits changes of any size within etcd's limits on a transaction.

A large change is staged in chunks, committed by one small key, and then copied into the records. Until the copy is
complete, readers lay it over the records, and nothing else is written.
"""

import contextlib
from collections import deque
from collections.abc import Iterator

from evenhand.model.errors import ErrorCode, EvenhandError
from evenhand.store.etcd import messages
from evenhand.store.etcd.fence import Fence
from evenhand.store.etcd.layout import Layout, end_of, with_checksum
from evenhand.store.etcd.lease import Lease
from evenhand.store.etcd.messages import Message
from evenhand.store.records import EncodedChange, pack, size_of_record

# etcd allows 128 operations, of which the head takes one, and 1.5 MiB, from which prefixes and framing must come.
_MAX_KEYS = 127
_MAX_BYTES = 2**20 + 2**17


class EtcdTerm:
    needs_renewal = True

    def __init__(self, layout: Layout, lease: Lease, fence: Fence, staged: EncodedChange) -> None:
        """`staged` is a change that an earlier leader committed and did not finish."""
        self._layout = layout
        self._lease = lease
        self._fence = fence
        self._steps_left = self._steps_to_finish(staged) if staged else deque()

    @property
    def is_held(self) -> bool:
        return self._lease.is_held

    def fits_one_commit(self, key_count: int, byte_count: int) -> bool:
        return key_count <= _MAX_KEYS and byte_count <= _MAX_BYTES

    def commit(self, change: EncodedChange) -> None:
        self._finish_staged()
        if self.fits_one_commit(len(change), sum(map(size_of_record, change.items()))):
            self._fence.transact([self._operation(key, value) for key, value in change.items()])
            return
        self._stage(change)
        self._steps_left = self._steps_to_finish(change)
        with contextlib.suppress(EvenhandError):  # It is stored, whatever happens to the copy.
            self._finish_staged()

    def take_over(self) -> None:
        """Finishes or drops what an earlier leader staged. What fails here is tried again before the next commit."""
        if self._steps_left:
            with contextlib.suppress(EvenhandError):
                self._finish_staged()
        else:
            self._fence.tidy([self._drop_chunks()])

    def release(self) -> None:
        self._lease.release()

    def _stage(self, change: EncodedChange) -> None:
        packed = pack(change)
        starts = range(0, len(packed), _MAX_BYTES)
        try:
            for number, start in enumerate(starts):
                self._fence.transact([messages.put(self._layout.chunk(number), packed[start : start + _MAX_BYTES])])
            self._fence.transact([messages.put(self._layout.committed, b"%d" % len(starts))])
        except EvenhandError as error:
            if error.code is ErrorCode.NOT_STORED:
                self._fence.tidy([self._drop_chunks()])
            raise

    def _finish_staged(self) -> None:
        while self._steps_left:
            self._fence.transact(self._steps_left[0])
            self._steps_left.popleft()

    def _steps_to_finish(self, change: EncodedChange) -> deque[list[Message]]:
        return deque([*self._copying_steps(change), [messages.delete(self._layout.committed), self._drop_chunks()]])

    def _copying_steps(self, change: EncodedChange) -> Iterator[list[Message]]:
        step: list[Message] = []
        byte_count = 0
        for record in change.items():
            size = size_of_record(record)
            if not self.fits_one_commit(len(step) + 1, byte_count + size):
                yield step
                step, byte_count = [], 0
            step.append(self._operation(*record))
            byte_count += size
        yield step

    def _operation(self, key: bytes, value: bytes | None) -> Message:
        if value is None:
            return messages.delete(self._layout.records + key)
        return messages.put(self._layout.records + key, with_checksum(key, value))

    def _drop_chunks(self) -> Message:
        return messages.delete(self._layout.staged, end_of(self._layout.staged))
