"""Says why a program cannot be run. The kernel's error often blames the wrong file, or none."""

import errno
import os
import stat

_HEAD_BYTES = 256
_MARKS = (b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")
_SHOWN_BYTES = 100


def is_broken_by_crlf(path: bytes) -> bool:
    """Whether its #! line gives an interpreter, which the kernel would start, an argument that it refuses."""
    words = _interpreter_line(_head(path))
    if len(words) != 2 or not words[1].endswith(b"\r"):
        return False
    interpreter = os.path.basename(words[0])
    return interpreter in (b"env", b"sh", b"bash", b"dash", b"zsh") or interpreter.startswith(b"python")


def diagnose(name: bytes, path: bytes | None, number: int) -> str:
    """Why `name`, found at `path` if at all, cannot be run. Empty if the error says it best. Call it as the task."""
    if path is None:
        if os.path.isfile(name):
            return f"it is in the working folder, which is not on the PATH: write {_shown(b'./' + name)}"
        return "there is no such program on the task's PATH"
    if number == errno.ETXTBSY:
        return "another process is still writing it"
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return _absence(path)
    except PermissionError:
        return "the task's user may not enter a folder on the way to it"
    except OSError:
        return ""
    if not stat.S_ISREG(mode):
        return "it is a folder" if stat.S_ISDIR(mode) else "it is not a plain file"
    if os.statvfs(path).f_flag & os.ST_NOEXEC:
        return "its file system is mounted with noexec: move it, or put its interpreter before it"
    if not os.access(path, os.X_OK):
        return "the task's user may not execute it: run chmod +x on it, or put its interpreter before it"
    return _fault_in(_head(path), number)


def _absence(path: bytes) -> str:
    if os.path.islink(path):
        return f"it is a link to {_shown(os.readlink(path))}, which does not exist"
    where = "on the agent's machine" if path.startswith(b"/") else f"in {_shown(os.getcwdb())}"
    return f"there is no such file {where}"


def _fault_in(head: bytes, number: int) -> str:
    if head.startswith(b"\x7fELF"):
        if number == errno.ENOENT:
            return "the loader that it was linked for is not on the agent's machine"
        return f"it is not built for this kind of machine ({os.uname().machine})" if number == errno.ENOEXEC else ""
    if head.startswith(_MARKS):
        return "it begins with a byte order mark, which hides any #! line: save it as UTF-8 without one"
    if not head.startswith(b"#!"):
        if number != errno.ENOEXEC:
            return ""
        if b"\0" in head:
            return "it is neither a Linux program nor a script"
        if head.lstrip().startswith(b"#!"):
            return "its #! line must be the very first thing in the file"
        return "it has no #! line: begin it with one such as #!/bin/sh, or put its interpreter before it"
    words = _interpreter_line(head)
    if not words:
        return "its #! line names no interpreter"
    if words[-1].endswith(b"\r"):
        return "its lines end in CRLF, as on Windows, which breaks its #! line: convert it, as with dos2unix"
    if not os.path.exists(words[0]):
        return f"its interpreter {_shown(words[0])} is not on the agent's machine"
    return f"its interpreter {_shown(words[0])} cannot be run: {os.strerror(number)}"


def _interpreter_line(head: bytes) -> list[bytes]:
    line = head[2:].partition(b"\n")[0] if head.startswith(b"#!") else b""
    return [word for word in line.replace(b"\t", b" ").split(b" ") if word]


def _head(path: bytes) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return b""
    try:
        return os.pread(descriptor, _HEAD_BYTES, 0)
    except OSError:
        return b""
    finally:
        os.close(descriptor)


def _shown(text: bytes) -> str:
    return repr(text[-_SHOWN_BYTES:].decode(errors="replace"))
