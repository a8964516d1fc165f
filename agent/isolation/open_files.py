"""The limit on open files: high for the agent, which needs one for each task, and ordinary for the tasks."""

import resource
from contextlib import suppress

# Read on import, before anything raises it. Programs that use select() fail under a high one.
ORDINARY_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def raise_open_file_limit() -> None:
    with suppress(ValueError, OSError):
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
