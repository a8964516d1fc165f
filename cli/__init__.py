"""The `evenhand` command."""

from evenhand.cli.entry import main

__all__ = ["main"]
