import shutil

import pytest

from tests.compatibility import protobuf_api
from tests.compatibility.__main__ import check_protobuf, record

SHOP = """
syntax = "proto3";
package shop.v1;
service Shop { rpc Buy(Order) returns (Order); }
enum Size { SIZE_UNSPECIFIED = 0; SIZE_SMALL = 1; }
message Order { string item = 1; optional uint32 count = 2; }
"""


class Project:
    """One small .proto file under the project's own rules."""

    def __init__(self, folder):
        self.folder, self.text_file, self.lines = folder, folder / "promised.txt", ["command buy"]
        shutil.copy(protobuf_api.PROTO / "buf.yaml", folder)
        self.edit("", "")
        (folder / protobuf_api.RECORD_NAME).write_text(protobuf_api.describe(folder))
        self.text_file.write_text("command buy\n")

    def edit(self, old, new):
        assert old in SHOP
        (self.folder / "shop.proto").write_text(SHOP.replace(old, new))

    def record(self, allow_breaks=False):
        return record(self.folder, self.text_file, lambda: self.lines, allow_breaks=allow_breaks)

    def records(self):
        return self.text_file.read_text(), (self.folder / protobuf_api.RECORD_NAME).read_text()


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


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
    project.edit(old, new)
    assert complaint in check_protobuf(project.folder)


def test_a_comment_is_no_change(project):
    project.edit("message Order", "// What is bought.\nmessage Order")
    assert check_protobuf(project.folder) == ""


def test_an_addition_passes_once_it_is_recorded_and_is_protected_from_then_on(project):
    project.edit("string item = 1;", "string item = 1; string note = 3;")
    assert protobuf_api.breaks(project.folder) == []
    assert "run `make promise`" in check_protobuf(project.folder)
    assert project.record() == ""
    assert check_protobuf(project.folder) == ""
    project.edit("", "")
    assert '"note" on message "Order" was deleted' in check_protobuf(project.folder)


@pytest.mark.parametrize("broken", ["protobuf", "text"])
def test_a_break_is_recorded_only_when_asked(project, broken):
    before = project.records()
    project.edit("string item = 1;", "string note = 3;" if broken == "protobuf" else "string item = 1; bool gift = 3;")
    project.lines = ["command sell"] if broken == "text" else ["command buy", "command sell"]
    assert "ALLOW_BREAKS=1" in project.record()
    assert project.records() == before
    assert project.record(allow_breaks=True) == ""
    assert check_protobuf(project.folder) == ""
    assert project.text_file.read_text().splitlines() == project.lines


@pytest.mark.parametrize("damage", ["", "{}", "<<<<<<< ours"])
def test_a_damaged_record_does_not_pass(project, damage):
    (project.folder / protobuf_api.RECORD_NAME).write_text(damage)
    with pytest.raises(RuntimeError, match=r"promised\.json"):
        check_protobuf(project.folder)
