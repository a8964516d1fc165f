"""Turns the device nodes that a task must not use into what its cgroup needs: rules in version 1, a program in 2."""

import errno
import os
import stat
import struct
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

# The types of device, and the operations, of `linux/bpf.h`.
_BPF_TYPES = {"b": 1, "c": 2}
_LOAD_WORD, _LOAD_CONSTANT, _MOVE, _AND, _OR_REGISTER, _SHIFT_LEFT = 0x61, 0x18, 0xB7, 0x57, 0x4F, 0x67
_SKIP_IF_DIFFERENT, _EXIT = 0x5D, 0x95
_MAJOR_BITS, _MINOR_BITS = 12, 20


class Node(NamedTuple):
    """A device as the kernel knows it, under whatever path. `type` is `c` or `b`."""

    type: str
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.type} {self.major}:{self.minor}"


def nodes_at(paths: Iterable[Path]) -> frozenset[Node]:
    """The devices at these paths. A path that is missing, or is no device, is left out."""
    return frozenset(filter(None, map(_node_at, paths)))


def _node_at(path: Path) -> Node | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    kind = {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}.get(stat.S_IFMT(found.st_mode))
    return Node(kind, os.major(found.st_rdev), os.minor(found.st_rdev)) if kind else None


def deny_rules(parent: Path, nodes: Collection[Node]) -> list[str]:
    """The lines for `devices.deny` of a new cgroup in `parent`. Raises OSError if they would have no effect.

    Below a list of allowed devices, as in a container, the kernel ignores the denial of one out of a range.
    """
    allowed = parent / "devices.list"
    for line in allowed.read_text().splitlines():
        kind, numbers, access = line.split()
        for node in nodes if access != "m" else ():
            if kind == node.type and numbers in ("*:*", f"{node.major}:*", f"*:{node.minor}"):
                cause = f"it allows {line!r}, from which cgroup v1 cannot take {str(node)!r}"
                raise OSError(errno.EOPNOTSUPP, cause, str(allowed))
    return [f"{node} rwm" for node in sorted(nodes)]


def deny_program(nodes: Collection[Node]) -> bytes:
    """A BPF program that returns 0 for any access to these nodes, and 1 for all others.

    It packs a device into one number. With one test for each node, the kernel verifies it in linear time.
    """
    verdict, context, asked, other = range(4)
    code = [
        # The context is three words: the access with the type in its lower half, the major and the minor.
        _instruction(_LOAD_WORD, asked, context, offset=0),
        _instruction(_AND, asked, value=0xFFFF),
    ]
    for offset, bits in ((4, _MAJOR_BITS), (8, _MINOR_BITS)):
        code += [
            _instruction(_SHIFT_LEFT, asked, value=bits),
            _instruction(_LOAD_WORD, other, context, offset=offset),
            _instruction(_OR_REGISTER, asked, other),
        ]
    code.append(_instruction(_MOVE, verdict, value=0))
    for node in sorted(nodes):
        code += [
            # A constant of 64 bits takes two instructions, the lower half first.
            _instruction(_LOAD_CONSTANT, other, value=node.major << _MINOR_BITS | node.minor),
            _instruction(0, value=_BPF_TYPES[node.type]),
            _instruction(_SKIP_IF_DIFFERENT, asked, other, offset=1),
            _instruction(_EXIT),
        ]
    return b"".join([*code, _instruction(_MOVE, verdict, value=1), _instruction(_EXIT)])


def _instruction(operation: int, target: int = 0, source: int = 0, *, offset: int = 0, value: int = 0) -> bytes:
    return struct.pack("<BBhI", operation, source << 4 | target, offset, value)
