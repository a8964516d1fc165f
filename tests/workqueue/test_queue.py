import asyncio

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from evenhand.workqueue import Lane, WorkQueue

FAST, SLOW = Lane.FAST, Lane.SLOW
KEYS = st.integers(0, 14)


def drain(queue):
    taken = []
    while (key := queue.take()) is not None:
        taken.append(key)
        queue.done(key)
    return taken


def test_a_fast_key_overtakes_every_waiting_slow_one():
    queue = WorkQueue()
    for key in range(10_000):
        queue.add(key, SLOW)
    queue.done(queue.take())
    queue.add("fresh")
    queue.add(9_999, FAST)
    assert drain(queue) == ["fresh", 9_999, *range(1, 9_999)]


def test_the_slow_lane_gets_one_turn_in_nine():
    queue = WorkQueue()
    for key in range(20):
        queue.add(key)
    queue.add("a", SLOW), queue.add("b", SLOW)
    assert drain(queue) == [*range(8), "a", *range(8, 16), "b", *range(16, 20)]


def test_retries_back_off_from_5_ms_to_30_s():
    now = 0.0
    queue = WorkQueue(clock=lambda: now)
    queue.add("key")
    assert queue.take() == "key"
    for wait in [0.005 * 2**step for step in range(13)] + [30, 30]:
        queue.retry("key")
        now += 0.99 * wait
        assert queue.take() is None
        now += 0.02 * wait
        assert queue.take() == "key"


@pytest.mark.parametrize("method", [WorkQueue.done, WorkQueue.retry])
def test_only_a_key_in_flight_can_be_finished(method):
    queue = WorkQueue()
    queue.add("key")
    with pytest.raises(ValueError, match="not in flight"):
        method(queue, "key")
    assert queue.take() == "key"


async def test_workers_wait_for_adds_and_for_retries():
    queue, attempts = WorkQueue(), asyncio.Queue()

    async def work():
        while True:
            attempts.put_nowait(await queue.get())

    workers = [asyncio.create_task(work()) for _ in range(3)]
    await asyncio.sleep(0)
    queue.add("a"), queue.add("b")
    assert {await attempts.get(), await attempts.get()} == {"a", "b"}
    queue.retry("a")
    assert await attempts.get() == "a"
    queue.add("b")
    queue.done("b")
    assert await attempts.get() == "b"
    for worker in workers:
        worker.cancel()


class QueueAgainstModel(RuleBasedStateMachine):
    """The model is one list of (key, lane, since), searched in full at every step."""

    def __init__(self):
        super().__init__()
        self.now = 0
        self.queue = WorkQueue(first_retry_seconds=1, longest_retry_seconds=4, clock=lambda: self.now)
        self.waiting, self.backing_off = [], []
        self.in_flight, self.added, self.failures = {}, {}, {}
        self.passed_over = 0

    def lane(self, lane):
        return [entry for entry in self.waiting if entry[1] is lane]

    def join(self, key, lane):
        lanes = [lane, *(entry[1] for entry in self.waiting + self.backing_off if entry[0] == key)]
        best = FAST if FAST in lanes else SLOW
        self.backing_off = [entry for entry in self.backing_off if entry[0] != key]
        if not any(entry[:2] == (key, best) for entry in self.waiting):
            self.waiting = [entry for entry in self.waiting if entry[0] != key] + [(key, best, self.now)]

    @rule(keys=st.lists(KEYS, min_size=1, max_size=12), lane=st.sampled_from(Lane))
    def add(self, keys, lane):
        for key in keys:
            self.queue.add(key, lane)
            if key in self.in_flight:
                self.added.setdefault(key, []).append(lane)
            else:
                self.join(key, lane)

    @rule(times=st.integers(1, 10))
    def take(self, times):
        for _ in range(times):
            fast, slow = self.lane(FAST), self.lane(SLOW)
            expected = (slow + fast if self.passed_over == 8 else fast + slow)[:1]
            assert self.queue.take() == (expected[0][0] if expected else None)
            for key, lane, since in expected:
                assert key not in self.in_flight
                self.waiting.remove((key, lane, since))
                self.in_flight[key] = lane
                self.passed_over = self.passed_over + 1 if slow and lane is FAST else 0

    @precondition(lambda self: self.in_flight)
    @rule(data=st.data(), succeeded=st.booleans())
    def finish(self, data, succeeded):
        key = data.draw(st.sampled_from(sorted(self.in_flight)))
        lane, added = self.in_flight.pop(key), self.added.pop(key, [])
        self.queue.done(key) if succeeded else self.queue.retry(key)
        self.failures[key] = 0 if succeeded else self.failures.get(key, 0) + 1
        if added:
            self.join(key, FAST if FAST in added or (lane is FAST and not succeeded) else SLOW)
        elif not succeeded:
            self.backing_off.append((key, lane, self.now + min(2 ** (self.failures[key] - 1), 4)))

    @rule(seconds=st.integers(1, 3))
    def wait(self, seconds):
        self.now += seconds
        self.waiting += sorted((entry for entry in self.backing_off if entry[2] <= self.now), key=lambda e: e[2])
        self.backing_off = [entry for entry in self.backing_off if entry[2] > self.now]

    @invariant()
    def depth_and_age_agree(self):
        assert len(self.queue) == len(self.waiting)
        for lane in Lane:
            assert self.queue.depth(lane) == len(self.lane(lane))
            assert self.queue.oldest_age(lane) == max((self.now - entry[2] for entry in self.lane(lane)), default=0)


TestQueueAgainstModel = QueueAgainstModel.TestCase
TestQueueAgainstModel.settings = settings(stateful_step_count=40)
