"""The names of custom resources come and go with their agents."""

import pytest

from evenhand.model import EvenhandError, ReasonKind
from tests.allocator.rig import Rig, entry


def names(prefix, count):
    return ";".join(f"{prefix}{number}:1" for number in range(count))


def test_departed_agents_give_their_names_back():
    rig = Rig()
    for number in range(20):
        rig.agent("passing", f"{names(f'r{number}_', 60)};set{number}:{{a}}")
        assert len(rig.total) == 60
        rig.remove_agent("passing")


def test_names_that_are_in_use_are_bounded_and_stay():
    rig = Rig(a=names("a", 64), b=names("b", 64), c=names("c", 64), d=names("d", 59))
    with pytest.raises(EvenhandError, match="maximum of 256 resource names"):
        rig.agent("e", "fpga:1")
    rig.remove_agent("d")
    with pytest.raises(EvenhandError, match="maximum of 256 resource names"):
        rig.agent("e", f"{names('d', 59)};fpga:1")
    rig.agent("e", f"{names('d', 58)};fpga:1")
    assert (len(rig.total), rig.total["fpga"], rig.total["d0"]) == (251, 1000, 1000)


def test_demand_and_settings_stay_with_their_name_when_another_takes_its_place():
    rig = Rig(old="cpus:8;fpga:8")
    rig.role("eng", limit="fpga:1", guarantee="fpga:1")
    rig.join("eng", entry("fpga", "fpga:1", 5), entry("tpu", "tpu:1", 2))
    rig.join("ops", entry("tpu", "tpu:1", 1))
    assert rig.offers() == [("eng", "old", "fpga:1")]

    rig.remove_agent("old")
    rig.agent("new", "tpu:3")
    assert rig.offers() == [("eng", "new", "tpu:2"), ("ops", "new", "tpu:1")]
    [waiting] = rig.explain("eng")
    assert (waiting.reasons[0].kind, waiting.reasons[0].resource) == (ReasonKind.FITS_NO_AGENT, "fpga")

    rig.agent("old", "cpus:8;fpga:8")
    assert rig.offers() == [("eng", "old", "fpga:1")]
