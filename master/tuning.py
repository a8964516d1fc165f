"""Settings for a process that is given over to a master.

Collecting all of a large cluster's garbage would stop the master for seconds, so what survives a slow collection is
left out of later ones. Such objects are still freed when the last reference to them goes. For that, the master unties
the cycles in whatever it drops: streams, frameworks, agents, roles and tasks.
"""

import contextlib
import gc
import resource
import time

_SLOW_COLLECTION_SECONDS = 0.005


class _Freezer:
    def __init__(self) -> None:
        self._started = 0.0

    def __call__(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._started = time.thread_time()
        elif time.thread_time() - self._started > _SLOW_COLLECTION_SECONDS:
            gc.freeze()


_FREEZER = _Freezer()


def tune_process() -> None:
    # Each agent's connection is an open file.
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    gc.set_threshold(25_000, 1, 1)
    if _FREEZER not in gc.callbacks:
        gc.callbacks.append(_FREEZER)


def collect_if_tuned() -> None:
    """Collects garbage. Python does so only when objects multiply, so while tasks turn over its next one grows."""
    if _FREEZER in gc.callbacks:
        gc.collect()


def collect_all_if_tuned() -> None:
    """Collects all garbage, for a master that has stepped down and dropped its state with the cycles in it."""
    if _FREEZER in gc.callbacks:
        gc.unfreeze()
        gc.collect()
