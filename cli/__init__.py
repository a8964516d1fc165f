"""The `evenhand` command: a module or package for each noun, and a few modules that they share."""

from evenhand.cli.entry import main

__all__ = ["main"]
