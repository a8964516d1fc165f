"""Settings for a process that is given over to a master."""

import contextlib
import gc
import resource


def tune_process() -> None:
    # Each agent's connection is an open file.
    with contextlib.suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    gc.freeze()
    gc.set_threshold(20_000, 10, 100)
