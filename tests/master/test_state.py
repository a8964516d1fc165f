"""The core's shared state is written only by the classes that its comments name."""

import ast
import inspect
import re
from collections import defaultdict
from pathlib import Path

from evenhand.master.core import links, state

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
# Fields of other classes, which have the name of a shared one.
NAMESAKES = (
    "shard.agents",
    "shards[owner].agents",
    "stats.offers",
    "group.deadline",
    "limits.tasks",
    "limits.frameworks",
    "plan.removed",
    "timeout.deadline",
    "wait.latest",
)


def declared_writers():
    writers, writer = defaultdict(set), None
    for line in (inspect.getsource(state) + inspect.getsource(links)).splitlines():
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


def test_each_shared_field_has_one_writer():
    declared, found = declared_writers(), defaultdict(set)
    for path in Path(state.__file__).parent.rglob("*.py"):
        for owner in ast.parse(path.read_text()).body:
            for target in map(written_by, ast.walk(owner)):
                if isinstance(target, ast.Attribute) and target.attr in declared:
                    text = ast.unparse(target)
                    if text != f"self.{target.attr}" and not text.endswith(NAMESAKES):
                        found[target.attr].add(owner.name)
    assert found["live_tasks"] == {"Tasks"}
    assert {field: others for field in found if (others := found[field] - declared[field])} == {}
