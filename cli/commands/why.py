"""`evenhand why`."""

import shutil
import sys
import time
from typing import Annotated, Literal

import typer

from evenhand.cli.calling import call_master
from evenhand.cli.json_output import explanation_json, print_json
from evenhand.cli.options import JsonFlag, MasterFlag, naming_flags
from evenhand.cli.text import say
from evenhand.cli.why_text import WhyText
from evenhand.client import Operator
from evenhand.model import Explanation, Principal, SubjectKind
from evenhand.model.errors import invalid

app = typer.Typer()

_MAX_ENTRIES = 200
_WIDEST = 100


@app.command()
def why(
    name: Annotated[
        str, typer.Argument(metavar="[NAME]", show_default=False, help="A framework, role, task or agent.")
    ] = "",
    kind: Annotated[
        Literal["framework", "role", "task", "agent"] | None, typer.Option(help="What NAME stands for.")
    ] = None,
    limit: Annotated[
        int, typer.Option(metavar="N", min=1, max=_MAX_ENTRIES, help="How many waiting entries to explain.")
    ] = 10,
    as_json: JsonFlag = False,
    master: MasterFlag = None,
) -> None:
    """Say why work is waiting, and what would help.

    Without NAME, it covers everything that waits.
    """
    if kind and not name:
        raise invalid("--kind", f"says what NAME stands for: add the name of the {kind}")

    async def ask(operator: Operator) -> tuple[list[Explanation], Principal]:
        explanations = await operator.why(name, kind=SubjectKind(kind) if kind else None, max_entries=limit)
        return explanations, await operator.authenticate()

    with naming_flags(name="NAME"):
        explanations, reader = call_master(master, ask)
    if as_json:
        print_json([explanation_json(explanation) for explanation in explanations])
        return
    # A pipe may lead to grep.
    width = min(shutil.get_terminal_size().columns, _WIDEST) if sys.stdout.isatty() else None
    text = WhyText(reader, time.time(), width)
    for index, explanation in enumerate(explanations):
        if index:
            say()
        for line in text.lines(explanation):
            say(line)
