"""How long the slow property tests run: briefly, or for minutes with HYPOTHESIS_PROFILE=deep."""

import os
import random

import pytest
from hypothesis import settings

DEEP = os.environ.get("HYPOTHESIS_PROFILE") == "deep"
TIME_LIMIT = [pytest.mark.timeout(3600)] if DEEP else []


def fewer_examples(divisor):
    return settings(max_examples=settings().max_examples // divisor)


def seeds(batch, count):
    for seed in range(batch * count, (batch + 1) * count):
        print("seed", seed)
        yield random.Random(seed)
