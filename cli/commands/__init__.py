"""One module for each subcommand, named after it and holding its `app`."""

NAMES = (
    "up",
    "run",
    "job",
    "why",
    "top",
    "events",
    "role",
    "task",
    "framework",
    "agent",
    "offer",
    "shard",
    "hold",
    "token",
    "serve",
    "backup",
    "restore",
    "demo",
    "simulate",
    "replay",
)
