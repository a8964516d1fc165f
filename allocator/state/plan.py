"""The one way to ask "what if": changes to the books that the placer, the quota and the order all see, until undone."""

import contextlib
from collections import deque
from collections.abc import Container, Iterable, Iterator
from typing import Self

from evenhand.allocator.budget import Budget
from evenhand.allocator.fairness.order import OWED, Node, Order, path_of
from evenhand.allocator.resources.vectors import Vector, overlap
from evenhand.allocator.state.ledger import Ledger
from evenhand.allocator.state.records import Allocation, Client, Entry, Holding, HoldSlot, Room


class Plan:
    """Use it in a `with`, which drops it at the end. Its maker then carries out what it has decided.

    Nothing else may change the books meanwhile. No entry wakes, and agents' and clients' lists of holdings stay as they
    are: `placed` and `freed` have the difference.
    """

    def __init__(self, ledger: Ledger, budget: Budget | None = None) -> None:
        self.ledger = ledger
        self.budget = budget or Budget()
        self.placed: dict[Holding, None] = {}
        self.freed: dict[Holding, None] = {}
        self._exits = contextlib.ExitStack()
        self._released: list[tuple[HoldSlot, Room, Vector]] = []
        self._keeping: list[HoldSlot] = []
        # Changes of share that the order has yet to hear of. Most plans never ask it.
        self._shifts: dict[Node[Client], Vector] = {}
        # When each node was last served, before the plan served it.
        self._served: dict[Node[Client], int] = {}

    def __enter__(self) -> Self:
        self._exits.enter_context(self.ledger.pool.growth_ignored())
        return self

    def __exit__(self, *_: object) -> None:
        with self._exits:
            for slot in self._keeping:
                self.ledger.let_go(slot)
            for holding in list(self.placed):
                self.free(holding)
            for holding in list(self.freed):
                self.restore(holding)
            for release in self._released:
                self.ledger.keep(*release)
            order = self.order
            for leaf in [node for node in self._served if node.client is not None]:
                order.set_served(leaf, self._served)

    @property
    def order(self) -> Order[Client]:
        order = self.ledger.order
        while self._shifts:
            leaf, amount = self._shifts.popitem()
            if amount:
                order.shift(leaf, amount)
        return order

    def place(self, entry: Entry, room: Room, now: float, *, preemptible: bool) -> list[Allocation]:
        """Starts tasks of the entry, those of each agent as one."""
        client, endless = entry.client, entry.demand is not None and entry.demand.endless
        codec, limit, guess = self.ledger.codec, entry.time_limit, entry.guess
        tasks = [
            Allocation(codec, client, agent, bundle, preemptible, now, limit, endless, None, guess)
            for agent, bundle in room.items()
        ]
        for task in tasks:
            self.placed[task] = None
            self._take(task)
        self._serve(client.node)
        return tasks

    def free(self, holding: Holding) -> None:
        """Ends a task or an offer."""
        if holding in self.placed:
            del self.placed[holding]
        else:
            self.freed[holding] = None
        self.ledger.pool.give_back(holding.agent, holding.bundle)
        self._charge(holding, -1)

    def restore(self, holding: Holding) -> None:
        """Undoes `free`. The room must still be there."""
        del self.freed[holding]
        self._take(holding)

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Restores what is freed inside it."""
        before = len(self.freed)
        yield
        while len(self.freed) > before:
            self.restore(next(reversed(self.freed)))

    def release(self, slots: Iterable[HoldSlot]) -> None:
        """Frees what these holds keep."""
        for slot in slots:
            if slot in self.ledger.keeping:
                self.budget.count_change(len(slot.kept) or 1)
                self._released.append((slot, slot.kept, slot.kept_under_limits))
                self.ledger.let_go(slot)

    def keep(self, slot: HoldSlot, room: Room) -> None:
        """For a slot that keeps nothing now. Its task counts in the order, as if it had started."""
        entry = slot.hold.entry
        self.budget.count_change(len(room) or 1)
        self._keeping.append(slot)
        self.ledger.keep(slot, room, entry.whole)
        self._shift(entry.client.node, entry.whole)
        self._exits.callback(self.ledger.order.shift, entry.client.node, -entry.whole)
        self._serve(entry.client.node)

    def _take(self, holding: Holding) -> None:
        self.ledger.pool.take(holding.agent, holding.bundle)
        self._charge(holding, 1)

    def _charge(self, holding: Holding, sign: int) -> None:
        total = sign * holding.bundle.total
        self.budget.count_change()
        self.ledger.quota.charge(holding.client, total, sign * holding.bundle.vector, holding.preemptible)
        self._shift(holding.client.node, total)

    def _shift(self, leaf: Node[Client], amount: Vector) -> None:
        self._shifts[leaf] = self._shifts.get(leaf, 0) + amount

    def _serve(self, leaf: Node[Client]) -> None:
        for node in path_of(leaf):
            self._served.setdefault(node, node.served)
        self.ledger.order.serve(leaf, self._shifts.pop(leaf, 0))


class Line:
    """Some open entries, in the one order. Use it in a `with`, and only one at a time.

    Those that go towards a guarantee are first. The `late` clients come after the others of their kind.
    """

    def __init__(
        self,
        books: Ledger | Plan,
        entries: Iterable[Entry],
        budget: Budget | None = None,
        late: Container[Client] = (),
    ) -> None:
        self._books = books
        self._ledger = books.ledger if isinstance(books, Plan) else books
        self._budget = budget or (books.budget if isinstance(books, Plan) else Budget())
        self._late = late
        self._queues: dict[Client, deque[Entry]] = {}
        for entry in entries:
            self._queues.setdefault(entry.client, deque()).append(entry)

    def __enter__(self) -> Self:
        for client in self._queues:
            self._call(client)
        return self

    def __exit__(self, *_: object) -> None:
        for client in self._queues:
            self._ledger.order.dismiss(client.node)

    def __contains__(self, client: Client) -> bool:
        return client in self._queues

    def first(self) -> Entry | None:
        order = self._books.order
        while self._queues:
            client = order.first()
            assert client is not None
            tier = client.node.tier
            entry = self._call(client)
            if client.node.tier == tier:
                return entry
        return None

    def drop(self, entry: Entry) -> None:
        client = entry.client
        self._budget.count_change()
        self._queues[client].remove(entry)
        if not self._queues[client]:
            del self._queues[client]
            self._ledger.order.dismiss(client.node)

    def put_back(self, entries: Iterable[Entry]) -> None:
        """Undoes the latest drops, which are given in their order."""
        for entry in reversed(list(entries)):
            self._queues.setdefault(entry.client, deque()).appendleft(entry)
            self._call(entry.client)

    def _call(self, client: Client) -> Entry:
        """Gives the client the tier that its next entry earns, and returns that entry."""
        self._budget.count_change()
        queue, owed = self._queues[client], None
        if client.role.guarantors and (claim := self._ledger.quota.claim(client.role)):
            owed = next((each for each in queue if overlap(claim, self._ledger.placer.least_need(each))), None)
        self._ledger.order.call(client.node, OWED - (4 if owed else 2) + (client in self._late))
        return owed or queue[0]
