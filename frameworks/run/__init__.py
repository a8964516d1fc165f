"""`evenhand run`: a framework that runs copies of one command and streams their output."""

from evenhand.frameworks.run.command import run_command

__all__ = ["run_command"]
