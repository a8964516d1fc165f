"""The journal, which runs each change in the order: store, then apply, then acknowledge.

A stored change is a generator. It checks, yields what must be written, and applies the change when it is resumed. If
the write fails, the error is raised at the `yield`, and memory is still as it was. Changes to one subject run one after
another, so what a change has checked of its subject still holds when it is resumed. A change with much to do
yields None between slices of it, and is resumed behind live work.
"""

from collections import deque
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from evenhand.model.errors import EvenhandError, internal_error

_Result = TypeVar("_Result")
_Item = TypeVar("_Item")

# By key, the new record, or None to delete it.
Records = Mapping[str, bytes | None]
Steps = Generator[Records | None, None, _Result]


@dataclass(frozen=True, slots=True)
class StoredChange:
    subject: str
    steps: Steps[Any]
    # It may come by the thousand, and so waits behind live work.
    is_bulk: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Write:
    """Records to be stored whole or not at all. Writes of different subjects may be stored in any order."""

    subject: str
    records: Records
    is_bulk: bool


class Journal:
    def __init__(self) -> None:
        self._queues: dict[str, deque[tuple[StoredChange, Callable[[Any], None]]]] = {}
        self._writes: list[Write] = []
        self.paused: deque[str] = deque()

    def run(self, change: StoredChange, finish: Callable[[Any], None] = lambda _: None) -> None:
        """Runs the change in its turn. `finish` gets what the steps return, or the EvenhandError that they raise."""
        if (queue := self._queues.get(change.subject)) is not None:
            queue.append((change, finish))
        else:
            self._queues[change.subject] = deque([(change, finish)])
            self._advance(change.subject, None)

    def take_writes(self) -> list[Write]:
        writes, self._writes = self._writes, []
        return writes

    def settle(self, write: Write, error: EvenhandError | None = None) -> None:
        self._advance(write.subject, error)

    def resume(self) -> None:
        """Gives the change that has been paused longest its next slice."""
        if self.paused:
            self._advance(self.paused.popleft(), None)

    def _advance(self, subject: str, error: EvenhandError | None) -> None:
        queue, fault = self._queues[subject], None
        while queue:
            change, finish = queue[0]
            try:
                records = next(change.steps) if error is None else change.steps.throw(error)
                if records is None:
                    self.paused.append(subject)
                else:
                    self._writes.append(Write(subject, records, change.is_bulk))
                break
            except StopIteration as end:
                outcome = end.value
            except EvenhandError as refusal:
                outcome = refusal.with_traceback(None)
            except Exception as unexpected:
                # Raised only once the queue has moved on, or its subject could never change again.
                outcome, fault = internal_error(), unexpected
            finish(outcome)
            queue.popleft()
            error = None
        else:
            del self._queues[subject]
        if fault is not None:
            raise fault


def in_slices(items: Sequence[_Item], size: int, action: Callable[[_Item], None]) -> Steps[None]:
    for start in range(0, len(items), size):
        if start:
            yield None
        for item in items[start : start + size]:
            action(item)
