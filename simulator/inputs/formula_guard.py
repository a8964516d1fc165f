"""Keeps a spreadsheet from taking text for a formula, in a way that can be undone.

The mark is an apostrophe. It also goes after a semicolon, where a spreadsheet in much of Europe starts a new cell.
"""

import re

_RISK = re.compile(r"""(^|;)(?=[\s"]*[-=+@'])""")
_MARK = re.compile(r"(^|;)'")


def guarded(text: str) -> str:
    cell = _RISK.sub(r"\1'", text)
    return cell if cell == cell.strip() or cell.startswith("'") else f"'{cell}"


def unguarded(cell: str) -> str:
    """The text without its marks. Spaces at the ends count only in a cell that starts with the mark."""
    if "'" not in cell:
        return cell.strip()
    return _MARK.sub(r"\1", cell if cell.startswith("'") else cell.strip())
