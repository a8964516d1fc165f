import pytest

from tests.master.driver import Driver


@pytest.fixture
def driver():
    return Driver()
