"""Settings for a process that is given over to a master."""

import contextlib
import gc
import resource
import time

_LONGEST_COLLECTION_SECONDS = 0.01


def tune_process() -> None:
    # Each agent's connection is an open file.
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    gc.set_threshold(50_000, 1, 1)
    if not any(isinstance(callback, _PauseLimiter) for callback in gc.callbacks):
        gc.callbacks.append(_PauseLimiter())


class _PauseLimiter:
    """Leaves what survives a slow garbage collection out of later ones, which would otherwise take seconds.

    Such objects are still freed when the last reference to them goes. For that, the master unties the cycles in
    whatever it drops: streams, frameworks, agents and tasks.
    """

    def __init__(self) -> None:
        self._started = 0.0

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._started = time.thread_time()
        elif time.thread_time() - self._started > _LONGEST_COLLECTION_SECONDS:
            gc.freeze()
