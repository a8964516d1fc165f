"""Small file systems that tests can fill."""

import contextlib
import os
import subprocess

import pytest


@contextlib.contextmanager
def small_disk(folder, options="size=4m"):
    folder.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"{options},mode=755", "none", folder]).returncode:
        pytest.skip("needs a root that may mount")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder, share=1.0):
    """Returns the file that takes the room."""
    disk = os.statvfs(folder)
    with contextlib.suppress(OSError), open(folder / "filler", "ab") as filler:
        filler.write(bytes(int(disk.f_bavail - disk.f_blocks * (1 - share) + 1) * disk.f_frsize))
    return folder / "filler"
