"""The simulated frameworks, one to a role. Each starts an owner's oldest work first, and lets what fits pass it."""

import abc
import itertools
from collections import Counter, deque
from collections.abc import Callable

from evenhand.allocator.resources import devices
from evenhand.allocator.resources.vectors import fits
from evenhand.master.core.links import FrameworkLink
from evenhand.model import Demand, Offer, TaskSpec, TaskUpdate, calls
from evenhand.model.checks import YEAR_SECONDS
from evenhand.model.demand import MAX_ENTRIES
from evenhand.model.events import Closed, Event, Reply
from evenhand.model.gangs import by_rank
from evenhand.model.gpus import WHOLE_GPU
from evenhand.simulator.simulation.machine_index import MachineIndex
from evenhand.simulator.simulation.machines import Machines
from evenhand.simulator.simulation.outcome import Attempt, Kind
from evenhand.simulator.simulation.virtual_master import VirtualMaster

# A request repeats every entry, so without a bound a backlog of unlike tasks would cost its square.
_MAX_ENTRIES_PER_OWNER = 256


class Queue:
    """The waiting tasks of a kind, or a gang. `owner` names their owner's token, or is empty for the framework's."""

    def __init__(self, entry_id: str, kind: Kind, owner: str, index: MachineIndex) -> None:
        self.id, self.kind, self.owner = entry_id, kind, owner
        # With the master's default cpus and mem, once they are known. Adding them to every call is slow.
        self.shape = kind.shape
        self.need, self.machines = index.pack(kind.shape), index.allowed(kind.constraints)
        self.attempts: deque[Attempt] = deque()
        self._demand: Demand | None = None

    @property
    def demand(self) -> Demand:
        if self._demand is None or self._demand.count != len(self.attempts) or self._demand.shape is not self.shape:
            self._demand = self.kind._replace(shape=self.shape).demand(self.id, len(self.attempts), self.owner)
        return self._demand


class Framework(abc.ABC):
    """One role's scheduler. It calls `on_offers` when it has some to `answer`."""

    def __init__(
        self,
        master: VirtualMaster,
        role: str,
        index: MachineIndex,
        machines: Machines,
        on_offers: Callable[["Framework"], None],
    ) -> None:
        self.role, self.framework_id = role, ""
        self.waiting = self.offers_received = 0
        self.offers: list[Offer] = []
        # By entry id, those that are not empty.
        self.queues: dict[str, Queue] = {}
        self._master, self._index, self._machines, self._on_offers = master, index, machines, on_offers
        self._by_kind: dict[Kind, Queue] = {}
        self._entry_numbers, self._task_numbers = itertools.count(), itertools.count(1)
        self._has_new_kind = False
        self._link = master.subscribe(role, self)

    def add(self, attempt: Attempt, *, first: bool = False) -> None:
        """Queues an attempt. Call `ask` next."""
        queue = self._by_kind.get(attempt.kind)
        if queue is None:
            owner = self._master.token_of_owner.get(attempt.kind.owner, "")
            queue = Queue(f"kind-{next(self._entry_numbers)}", attempt.kind, owner, self._index)
            if not attempt.kind.gang:
                self._by_kind[attempt.kind] = queue
        self._has_new_kind |= not queue.attempts
        (queue.attempts.appendleft if first else queue.attempts.append)(attempt)
        self.queues[queue.id] = queue
        self.waiting += 1

    @abc.abstractmethod
    def ask(self) -> None: ...

    @abc.abstractmethod
    def answer(self) -> None: ...

    def receive(self, link: FrameworkLink, messages: list[Event]) -> None:
        updates = []
        for event in messages:
            if isinstance(event, Offer):
                if not self.offers:
                    self._on_offers(self)
                self.offers.append(event)
                self.offers_received += 1
            elif isinstance(event, TaskUpdate):
                assert event.sequence, f"the master refused a simulated task: {event.message}"
                updates.append((event.launch_id, event.sequence))
            elif isinstance(event, Reply | Closed) and event.error is not None:
                raise event.error
            elif isinstance(event, Reply):
                self.framework_id = self.framework_id or event.framework_id
        if updates:
            self._master.call(link, calls.Acknowledge(updates))

    def _oldest_first(self) -> list[Queue]:
        return sorted(self.queues.values(), key=lambda queue: queue.attempts[0].number)

    def _take(self, queue: Queue, offer: Offer) -> list[TaskSpec]:
        """The launches of the queue's first attempt."""
        attempt = queue.attempts.popleft()
        if not queue.attempts:
            del self.queues[queue.id]
        self.waiting -= 1
        attempt.machines = [place.agent_id for place in by_rank(offer.gang)] if offer.gang else (offer.agent_id,)
        task_ids = [f"{self.framework_id}-{next(self._task_numbers)}" for _ in attempt.machines]
        self._machines.expect(task_ids, attempt)
        entry_id, limit = queue.id if offer.entries else "", queue.kind.time_limit
        return [
            TaskSpec(task_id, "true", queue.shape, demand_id=entry_id, owner=queue.owner, time_limit_seconds=limit)
            for task_id in task_ids
        ]


class RequestingFramework(Framework):
    """Says what it needs with REQUEST_RESOURCES, one entry to a kind or a gang."""

    _left_some_out = False

    def ask(self) -> None:
        queues = self._oldest_first()
        if len(queues) > _MAX_ENTRIES_PER_OWNER:
            queues = _first_of_each_owner(queues)
        self._left_some_out = len(queues) < len(self.queues)
        self._master.call(self._link, calls.RequestResources(self.role, [queue.demand for queue in queues]))
        if self._has_new_kind:
            self._has_new_kind = False
            for entry in self._master.allocator.open_entries(self.framework_id):
                if entry.demand and entry.demand.shape:
                    self.queues[entry.demand.id].shape = entry.demand.shape

    def answer(self) -> None:
        offers, self.offers, kinds = self.offers, [], len(self.queues)
        for offer in offers:
            tasks = [
                task
                for entry_id, units in offer.entries.items()
                for _ in range(1 if offer.gang else units)
                for task in self._take(self.queues[entry_id], offer)
            ]
            self._master.call(self._link, calls.Accept([offer.id], tasks))
        if self._left_some_out and len(self.queues) < kinds:
            self.ask()


def _first_of_each_owner(queues: list[Queue]) -> list[Queue]:
    """As many as one request may hold, with the owners taking turns."""
    seen, places = Counter[str](), dict[Queue, int]()
    for queue in queues:
        seen[queue.owner] += 1
        if seen[queue.owner] <= _MAX_ENTRIES_PER_OWNER:
            places[queue] = seen[queue.owner]
    return sorted(places, key=places.__getitem__)[:MAX_ENTRIES]


class ClassicFramework(Framework):
    """Takes classic offers, as sparingly as a framework can without requests.

    It filters whatever it leaves for as long as it may, revives only for a kind that was not waiting already, and
    suppresses when nothing waits. It fills offers in the order in which they came.
    """

    def ask(self) -> None:
        if self._has_new_kind:
            self._has_new_kind = False
            self._master.call(self._link, calls.Revive())

    def answer(self) -> None:
        offers, self.offers, useless = self.offers, [], []
        queues = self._oldest_first()
        for offer in offers:
            if queues and (tasks := self._fill(offer, queues)):
                self._master.call(self._link, calls.Accept([offer.id], tasks, YEAR_SECONDS))
                queues = self._oldest_first()
            else:
                useless.append(offer.id)
        if useless:
            self._master.call(self._link, calls.Decline(useless, YEAR_SECONDS))
        if not self.waiting:
            self._master.call(self._link, calls.Suppress())

    def _fill(self, offer: Offer, queues: list[Queue]) -> list[TaskSpec]:
        free, tasks = offer.resources, []
        amounts, free_gpus = self._index.pack(free), self._index.devices(offer.agent_id, offer.gpus)
        for queue in queues:
            shape = queue.kind.shape
            while fits(queue.need, amounts) and offer.agent_id in queue.machines and queue.attempts:
                gpus = shape.scalars.get("gpus", 0)
                if not free.contains(shape) or gpus > devices.largest_task(free_gpus):
                    break
                if piece := min(gpus, WHOLE_GPU):
                    # As the master will pick them.
                    free_gpus -= devices.take(free_gpus, piece, gpus // piece)
                tasks += self._take(queue, offer)
                free, amounts = free - shape, amounts - queue.need
        return tasks
