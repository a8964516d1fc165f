"""The allocator's shared records are written only by the classes that their comments name."""

from pathlib import Path

from evenhand.allocator.state import records
from tests.writers import declared_writers, writers_in

NAMESAKES = (
    *("future.offered", "_copy.entries", "counts.free", "above.used", "figures.used", "account.used", "shard.members"),
    *("selector.users", "own.owed", "above.owed_below", "node.active"),
    *("_undated.pop().since", "arrival.tasks", "arrivals[0].tasks", "arrivals[-1].tasks"),
)


def test_each_shared_field_has_one_writer():
    declared = declared_writers(records)
    found = writers_in(Path(records.__file__).parents[1], declared, NAMESAKES)
    assert found["used_for_good"] == {"Ledger"}
    # A dry run's copy of the books takes its own records apart.
    assert {field: others for field in found if (others := found[field] - declared[field] - {"Copy"})} == {}
