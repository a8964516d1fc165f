"""Denies a task's cgroup the use of some device nodes, as the agent has planned it.

The layouts and constants are those of the kernel's `linux/bpf.h`.
"""

import ctypes
import errno
import os
import sys

from evenhand.agent.supervisor.cgroups import write_control
from evenhand.agent.supervisor.loop import libc

# The cgroup, and either version 1's rules for `devices.deny` or version 2's BPF program.
Denial = tuple[str, list[str] | bytes]

# All of these are little-endian.
_BPF_SYSCALLS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361}
_PROG_LOAD, _PROG_ATTACH, _PROG_QUERY = 5, 8, 16
_PROG_TYPE_CGROUP_DEVICE = 15
_ATTACH_TYPE_CGROUP_DEVICE = 6
_F_ALLOW_MULTI = 2
_F_QUERY_EFFECTIVE = 1
_INSTRUCTION_BYTES = 8
# The kernel writes its answers into the request, some of them beyond the fields that were asked for.
_REQUEST_BYTES = 256


def deny_devices(denial: Denial) -> None:
    """The denial lasts exactly as long as the cgroup, and binds every cgroup below it."""
    folder, rules = denial
    if isinstance(rules, bytes):
        _attach(folder, rules)
    else:
        for rule in rules:
            write_control(f"{folder}/devices.deny", rule)


def count_programs(folder: str) -> int:
    """How many device programs bind a cgroup of version 2, with those that it inherits."""
    group = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _, answer = _bpf(_PROG_QUERY, _u32(group, _ATTACH_TYPE_CGROUP_DEVICE, _F_QUERY_EFFECTIVE))
    finally:
        os.close(group)
    return int.from_bytes(answer[24:28], "little")


def _attach(folder: str, code: bytes) -> None:
    group = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        program = _load(code)
        try:
            # With this flag, a container that the task starts adds its own program and does not displace this one.
            _bpf(_PROG_ATTACH, _u32(group, program, _ATTACH_TYPE_CGROUP_DEVICE, _F_ALLOW_MULTI))
        finally:
            os.close(program)
    finally:
        os.close(group)


def _load(code: bytes) -> int:
    # Only a program that calls the kernel's helpers needs to name a licence.
    instructions, licence = ctypes.create_string_buffer(code), ctypes.create_string_buffer(b"")
    request = _u32(_PROG_TYPE_CGROUP_DEVICE, len(code) // _INSTRUCTION_BYTES)
    request += b"".join(ctypes.addressof(each).to_bytes(8, "little") for each in (instructions, licence))
    program, _ = _bpf(_PROG_LOAD, request.ljust(48, b"\0") + b"evenhand_gpus")
    return program


def _bpf(command: int, request: bytes) -> tuple[int, bytes]:
    """The system call's result, and the request as the kernel has left it."""
    number = _BPF_SYSCALLS.get(os.uname().machine)
    # A 32-bit Python on a 64-bit kernel has other numbers.
    if number is None or sys.maxsize < 2**32:
        raise OSError(errno.ENOSYS, "not supported on this kind of processor", "bpf()")
    buffer = ctypes.create_string_buffer(request, _REQUEST_BYTES)
    result: int = libc.syscall(ctypes.c_long(number), ctypes.c_long(command), buffer, ctypes.c_long(_REQUEST_BYTES))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "bpf()")
    return result, buffer.raw


def _u32(*numbers: int) -> bytes:
    return b"".join(number.to_bytes(4, "little") for number in numbers)
