import pytest

from evenhand.master.web import cache
from tests.web.sites import open_site


@pytest.fixture
async def site(tmp_path):
    async with open_site(tmp_path) as site:
        yield site


@pytest.fixture(autouse=True)
def fresh_answers(monkeypatch):
    """Answers are shared only while they are being made, so that tests need not wait for the next."""
    monkeypatch.setattr(cache, "_LONGEST_SECONDS", 0)
