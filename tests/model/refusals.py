import pytest

from evenhand.model import ErrorCode, EvenhandError


def refusal(call, *args, **kwargs):
    """The error with which `call` refuses its input."""
    with pytest.raises(EvenhandError) as caught:
        call(*args, **kwargs)
    assert caught.value.code is ErrorCode.INVALID
    return caught.value
