"""The check of the .proto files, on one small file under the project's own rules."""

import shutil

import pytest

from tests.compatibility.__main__ import PROTO, RECORD_NAME, breaks, record

SHOP = """
syntax = "proto3";
package shop.v1;
service Shop { rpc Buy(Order) returns (Order); }
enum Size { SIZE_UNSPECIFIED = 0; SIZE_SMALL = 1; }
message Order { string item = 1; optional uint32 count = 2; }
"""


def edit(project, old, new):
    assert old in SHOP
    (project / "shop.proto").write_text(SHOP.replace(old, new))


@pytest.fixture
def project(tmp_path):
    shutil.copy(PROTO / "buf.yaml", tmp_path)
    edit(tmp_path, "", "")
    record(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("string item = 1;", "", 'field "1" with name "item" on message "Order" was deleted'),
        ("string item = 1;", "reserved 1;", 'field "1" with name "item" on message "Order" was deleted'),
        ("item = 1", "item = 3", 'field "1" with name "item" on message "Order" was deleted'),
        ("string item", "bytes item", 'changed type from "string" to "bytes"'),
        ("string item", "string thing", 'changed name from "item" to "thing"'),
        ("optional uint32", "uint32", "changed cardinality"),
        ("SIZE_SMALL = 1;", "", 'enum value "1" on enum "Size" was deleted'),
        ("returns (Order)", "returns (stream Order)", "changed from server unary to server streaming"),
    ],
)
def test_a_break_fails_the_check(project, old, new, complaint):
    edit(project, old, new)
    assert complaint in breaks(project)


def test_an_addition_passes_and_is_protected_once_it_is_recorded(project):
    edit(project, "string item = 1;", "string item = 1; string note = 3;  // For the packer.\n")
    assert breaks(project) == ""
    record(project)
    edit(project, "", "")
    assert '"note" on message "Order" was deleted' in breaks(project)


@pytest.mark.parametrize("damage", ["", "{}", "<<<<<<< ours"])
def test_a_damaged_record_does_not_pass(project, damage):
    (project / RECORD_NAME).write_text(damage)
    with pytest.raises(RuntimeError, match=r"promised\.json"):
        breaks(project)
