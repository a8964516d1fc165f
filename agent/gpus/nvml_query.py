"""A program that asks NVML about every card, and prints the answers as JSON. It imports nothing of Evenhand.

Its arguments are the folder with NVML's bindings, and the seconds after which it ends even if its agent has gone.
"""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any


def main() -> None:
    sys.path.append(sys.argv[1])
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(int(sys.argv[2]))
    # The library prints warnings of its own.
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)
        import pynvml

        json.dump(_Query(pynvml).machine(), output)


class _Query:
    def __init__(self, nvml: Any) -> None:
        self._nvml = nvml

    def machine(self) -> dict[str, Any]:
        nvml = self._nvml
        try:
            nvml.nvmlInit()
            cards = [self._card(index) for index in range(nvml.nvmlDeviceGetCount())]
        except nvml.NVMLError as error:
            has_library = error.value != nvml.NVML_ERROR_LIBRARY_NOT_FOUND
            is_absent = not has_library or error.value == nvml.NVML_ERROR_DRIVER_NOT_LOADED
            return {"error": self._message(error), "is_absent": is_absent, "has_library": has_library}
        with contextlib.suppress(nvml.NVMLError):
            nvml.nvmlShutdown()
        return {"cards": cards}

    def _card(self, index: int) -> dict[str, Any]:
        nvml = self._nvml
        card: dict[str, Any] = {}
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            card["uuid"] = self._optional(nvml.nvmlDeviceGetUUID, handle)
            card["minor"] = self._optional(nvml.nvmlDeviceGetMinorNumber, handle)
            card |= self._size(handle)
            # The modes are the current one, and the one after the next reset.
            modes = self._optional(nvml.nvmlDeviceGetMigMode, handle)
            if modes and modes[0] == nvml.NVML_DEVICE_MIG_ENABLE:
                slices = [self._slice(handle, each) for each in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle))]
                card["slices"] = [each for each in slices if each]
        except nvml.NVMLError as error:
            # The count includes cards that are kept from this process.
            card["is_denied"] = not card and error.value == nvml.NVML_ERROR_NO_PERMISSION
            card["error"] = self._message(error)
        return card

    def _slice(self, card: Any, index: int) -> dict[str, Any] | None:
        nvml = self._nvml
        try:
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
        except nvml.NVMLError as error:
            # The indexes have gaps.
            if error.value in (nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_ERROR_NO_PERMISSION):
                return None
            raise
        return {
            "uuid": nvml.nvmlDeviceGetUUID(handle),
            "gpu_instance": nvml.nvmlDeviceGetGpuInstanceId(handle),
            "compute_instance": nvml.nvmlDeviceGetComputeInstanceId(handle),
            **self._size(handle),
        }

    def _size(self, handle: Any) -> dict[str, Any]:
        memory = self._optional(self._nvml.nvmlDeviceGetMemoryInfo, handle)
        model = self._optional(self._nvml.nvmlDeviceGetName, handle)
        return {"model": model, "memory_bytes": 0 if memory is None else memory.total}

    def _optional(self, call: Callable[[Any], Any], handle: Any) -> Any:
        """None if a working card cannot say: memory shared with the CPU, a card in MIG mode, a driver before MIG."""
        nvml = self._nvml
        harmless = (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_FUNCTION_NOT_FOUND)
        try:
            return call(handle)
        except nvml.NVMLError as error:
            if error.value in harmless:
                return None
            raise
        except UnicodeDecodeError:
            return None

    def _message(self, error: Any) -> str:
        """The library's own words, which nvidia-smi shows too. The bindings have others."""
        try:
            return str(self._nvml.nvmlErrorString(error.value))
        except self._nvml.NVMLError:
            return str(error.__context__ or error)


if __name__ == "__main__":
    main()
