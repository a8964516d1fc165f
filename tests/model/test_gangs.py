import pytest

from evenhand.model import Demand, GangPlace, Resources
from evenhand.model.gangs import MAX_GANG_SIZE, by_rank
from tests.model.refusals import refusal

SHAPE = Resources.of(cpus=1)


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"count": None}, "count"),
        ({"count": MAX_GANG_SIZE + 1}, "count"),
        ({"shape": None}, "shape"),
        ({"growth": True}, "growth"),
        ({"gang": "yes"}, "gang"),
        ({"per_agent": -1}, "per_agent"),
        ({"per_agent": "2"}, "per_agent"),
        ({"same": "rack=a"}, "same"),
        ({"same": None}, "same"),
        ({"gang": False, "per_agent": 2}, "per_agent"),
        ({"gang": False, "same": "rack"}, "same"),
    ],
)
def test_a_bad_gang_is_refused_by_field(fields, blamed):
    assert refusal(Demand, "g", **{"shape": SHAPE, "count": 2, "gang": True} | fields).field == blamed


@pytest.mark.parametrize("count", [0, 1, MAX_GANG_SIZE])
def test_the_sizes_of_a_gang(count):
    assert Demand("g", SHAPE, count, gang=True, per_agent=2, same="rack").count == count


def test_ranks_fill_one_agent_after_another():
    first, second = GangPlace("b", "host-b", 2), GangPlace("a", "host-a", 1)
    assert by_rank([first, second]) == [first, first, second]
