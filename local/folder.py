"""The folder that holds a local cluster's state."""

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator
from pathlib import Path

from evenhand.model import ErrorCode, EvenhandError


@contextlib.contextmanager
def claim_folder(path: Path | None) -> Iterator[Path]:
    """`path`, locked against other clusters, or else a temporary folder that is removed afterwards."""
    if path is None:
        with tempfile.TemporaryDirectory(prefix="evenhand-", ignore_cleanup_errors=True) as temporary:
            yield Path(temporary)
        return
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (path / "cluster.lock").open("a")
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise EvenhandError(ErrorCode.INVALID, f"cannot use {path} ({cause}): choose another folder", "dir") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"another cluster is running in {path}: stop it, or choose another folder"
            raise EvenhandError(ErrorCode.CONFLICT, message, "dir") from None
        yield path
