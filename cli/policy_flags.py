"""The flags for holds, evictions and shards, which `up` and `serve master` share."""

from typing import Annotated

import typer

from evenhand.cli.options import naming_flags
from evenhand.master import MasterSettings
from evenhand.model.durations import parse_duration

_DEFAULTS = MasterSettings()

HOLD_AFTER = f"{_DEFAULTS.hold_after_seconds:g}s"
HOLD_FOR = f"{_DEFAULTS.hold_for_seconds:g}s"
MIN_RUNTIME = f"{_DEFAULTS.min_runtime_seconds:g}s"
SHARD_DWELL = f"{_DEFAULTS.shard_dwell_seconds:g}s"

HoldAfterFlag = Annotated[
    str, typer.Option("--hold-after", metavar="TIME", help="How long a large task waits before room is held for it.")
]
HoldForFlag = Annotated[str, typer.Option("--hold-for", metavar="TIME", help="How long such a hold lasts; 0 for none.")]
MinRuntimeFlag = Annotated[
    str, typer.Option("--min-runtime", metavar="TIME", help="How long a task is safe from eviction for fair share.")
]
ShardDwellFlag = Annotated[
    str, typer.Option("--shard-dwell", metavar="TIME", help="How long a shard keeps an agent, whatever its load.")
]


def read_settings(hold_after: str, hold_for: str, min_runtime: str, shard_dwell: str) -> MasterSettings:
    with naming_flags(
        hold_after_seconds="--hold-after",
        hold_for_seconds="--hold-for",
        min_runtime_seconds="--min-runtime",
        shard_dwell_seconds="--shard-dwell",
    ):
        return MasterSettings(
            hold_after_seconds=parse_duration("--hold-after", hold_after),
            hold_for_seconds=parse_duration("--hold-for", hold_for),
            min_runtime_seconds=parse_duration("--min-runtime", min_runtime),
            shard_dwell_seconds=parse_duration("--shard-dwell", shard_dwell),
        )
