"""Private files that are replaced in one step."""

import errno
import os
import subprocess
import sys

import pytest

from evenhand.store.files import replace_file


def test_a_link_that_is_left_as_the_draft_is_not_written_through(tmp_path):
    (tmp_path / "public").write_text("untouched")
    (tmp_path / ".secret.draft").symlink_to("public")
    replace_file(tmp_path / "secret", b"new")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"public": "untouched", "secret": "new"}
    assert (tmp_path / "secret").lstat().st_mode & 0o777 == 0o600


def test_a_failure_keeps_the_old_file_and_leaves_no_draft(tmp_path, monkeypatch):
    def no_room(_):
        raise OSError(errno.ENOSPC, "no room")

    monkeypatch.setattr(os, "fsync", no_room)
    replace_file(tmp_path / "secret", b"old", durable=False)
    with pytest.raises(OSError, match="no room"):
        replace_file(tmp_path / "secret", b"new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_client_needs_no_sqlite():
    subprocess.run(
        [sys.executable, "-c", "import sys, evenhand.client; sys.exit('sqlite3' in sys.modules)"], check=True
    )
