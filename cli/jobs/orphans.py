"""The warning about tasks that an earlier jobs framework left behind."""

from evenhand.cli.output.text import warn
from evenhand.client import Operator
from evenhand.model.phrases import counted

# Importing it from the framework would slow every command that only needs the name.
FRAMEWORK_NAME = "jobs"


async def warn_of_orphans(operator: Operator) -> None:
    """Warns of tasks of other jobs frameworks than the one that serves now.

    With a new store a jobs framework subscribes anew, and the old one stays for a year.
    """
    for each in await operator.list_frameworks():
        if each.spec.name == FRAMEWORK_NAME and not each.connected and each.tasks:
            warn(
                f"an earlier jobs framework left {counted(each.tasks, 'task')} that this store of jobs does "
                f"not know. Restore its store, or end them with `evenhand framework teardown {each.id}`."
            )
