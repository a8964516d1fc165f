import errno
import os
import stat

import pytest

from evenhand.model.errors import ErrorCode
from evenhand.store.backup import read_backup, restore, write_backup
from tests.store.checks import many, refused

RECORDS = {"": b"", "rôle/a": b"\0\xff", "token": b"secret"}


@pytest.fixture
def backup(tmp_path):
    path = tmp_path / "cluster.backup"
    write_backup(path, RECORDS)
    return path


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_backup_is_one_private_file(backup):
    assert read_backup(backup) == RECORDS
    assert stat.S_IMODE(backup.stat().st_mode) == 0o600
    assert list(backup.parent.iterdir()) == [backup]


@pytest.mark.parametrize("has_links", [True, False])
def test_a_backup_is_replaced_only_when_told_to(tmp_path, monkeypatch, has_links):
    if not has_links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    backup = tmp_path / "cluster.backup"
    write_backup(backup, RECORDS)
    with refused(ErrorCode.CONFLICT, backup):
        write_backup(backup, {})
    assert read_backup(backup) == RECORDS
    write_backup(backup, {}, replace=True)
    assert read_backup(backup) == {}


def test_a_failed_backup_leaves_the_old_one(backup, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    with refused(ErrorCode.NOT_STORED, backup, "No space"):
        write_backup(backup, {}, replace=True)
    assert read_backup(backup) == RECORDS
    assert list(backup.parent.iterdir()) == [backup]


def test_every_cut_and_every_flipped_byte_is_refused(backup):
    whole = backup.read_bytes()
    for offset, byte in enumerate(whole):
        for content in (whole[:offset], whole[:offset] + bytes([byte ^ 1]) + whole[offset + 1 :]):
            backup.write_bytes(content)
            with refused(ErrorCode.INVALID, backup):
                read_backup(backup)


def test_newer_foreign_and_absent_files_are_told_apart(backup):
    backup.write_bytes(backup.read_bytes().replace(b"\n\0\0\0\2", b"\n\0\0\0\3", 1))
    with refused(ErrorCode.INVALID, backup, "format 3", "upgrade"):
        read_backup(backup)
    backup.write_text("[roles]\n")
    with refused(ErrorCode.INVALID, backup, "not an Evenhand backup"):
        read_backup(backup)
    backup.unlink()
    with refused(ErrorCode.NOT_FOUND, backup):
        read_backup(backup)


async def test_a_backup_moves_a_running_cluster_from_sqlite_to_etcd(folder, url, opened, leading, tmp_path):
    records = {**RECORDS, **many(500, b"v")}
    await (await leading(folder)).write(records)
    write_backup(tmp_path / "moving", await opened(folder).read())
    await restore(opened(url), read_backup(tmp_path / "moving"))
    assert await opened(url).read() == records
