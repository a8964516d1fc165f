"""What `run`, jobs and Dask share: a template for a command's tasks, and the rules for trying it again."""

from evenhand.frameworks.attempts.template import TaskTemplate

__all__ = ["TaskTemplate"]
