import asyncio
import contextlib

import pytest

from evenhand.model.errors import EvenhandError


@contextlib.contextmanager
def refused(code, *phrases):
    with pytest.raises(EvenhandError) as caught:
        yield
    assert caught.value.code is code, caught.value
    assert "\n" not in str(caught.value)
    for phrase in phrases:
        assert str(phrase) in str(caught.value)


async def codes(calls):
    """For each call, None or the code of its error."""
    return [error and error.code for error in await asyncio.gather(*calls, return_exceptions=True)]


async def ask(child, line):
    child.stdin.write(f"{line}\n".encode())
    return (await child.stdout.readline()).decode().strip()


async def kill(child):
    """Returns what it had still to say."""
    child.kill()
    return (await child.communicate())[0]


def many(count, value):
    return {f"key/{number}": value for number in range(count)}
