"""Random calls of the whole public API, checked against a plain model; see model_checks.py for what must hold."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.allocator.depth import DEEP, TIME_LIMIT, fewer_examples
from tests.allocator.random_calls import CALLS, RandomCalls

pytestmark = TIME_LIMIT
_WALKS_PER_TEST = 20


class AllocatorMachine(RuleBasedStateMachine):
    @initialize(seed=st.integers(0, 2**32))
    def start(self, seed):
        self.calls, self.seed = RandomCalls(seed), seed

    @rule(call=st.sampled_from(CALLS), seed=st.integers(0, 2**32))
    def call(self, call, seed):
        # A seed per call, so that shrinking can drop one call and leave the others as they were.
        self.calls.random.seed(self.seed << 33 | seed)
        self.calls.make(call)

    @invariant()
    def the_books_agree(self):
        self.calls.check_books()


TestAllocatorMachine = AllocatorMachine.TestCase
TestAllocatorMachine.settings = settings(fewer_examples(3), stateful_step_count=50)


@pytest.mark.parametrize("batch", range(200 if DEEP else 10))
def test_long_walks_keep_every_rule_and_leave_nothing_behind(batch):
    """Missed wake-ups need longer histories than hypothesis makes in the time."""
    for seed in range(batch * _WALKS_PER_TEST, (batch + 1) * _WALKS_PER_TEST):
        walk(seed)


def walk(seed):
    print(f"walk({seed})")
    calls = RandomCalls(seed)
    for step in range(150):
        calls.make(calls.random.choice(CALLS))
        if step % 10 == 0:
            calls.check_books()
    calls.remove_everything()
