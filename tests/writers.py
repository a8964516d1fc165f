"""Checks the "Written by" comments of shared records against the code that writes them."""

import ast
import inspect
import re
from collections import defaultdict

MUTATORS = {
    "add",
    "append",
    "clear",
    "discard",
    "extend",
    "pop",
    "popitem",
    "popleft",
    "remove",
    "setdefault",
    "update",
}


def declared_writers(*modules):
    writers, writer = defaultdict(set), None
    for line in "".join(map(inspect.getsource, modules)).splitlines():
        if heading := re.fullmatch(r" +# Written by (\w+)\.", line):
            writer = heading[1]
        elif not line:
            writer = None
        elif writer and (field := re.match(r" +(?:self\.)?(\w+)(:| =)", line)):
            writers[field[1]].add(writer)
    return writers


def written_by(node):
    """The attribute that the node sets, or whose contents it changes."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
        return node.func.value
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return node.value if isinstance(node, ast.Subscript) else node
    return None


def writers_in(folder, fields, namesakes):
    """By field, the classes and functions that write it. `namesakes` are other classes' fields of the same names."""
    found = defaultdict(set)
    for path in folder.rglob("*.py"):
        for owner in ast.parse(path.read_text()).body:
            for target in map(written_by, ast.walk(owner)):
                if isinstance(target, ast.Attribute) and target.attr in fields:
                    text = ast.unparse(target)
                    if text != f"self.{target.attr}" and not text.endswith(namesakes):
                        found[target.attr].add(owner.name)
    return found
