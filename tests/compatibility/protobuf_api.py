"""Compares the .proto files with `proto/promised.json`, a descriptor set with one field to a line."""

import json
import subprocess
import sys
from pathlib import Path

PROTO = Path(__file__).parents[2] / "proto"
RECORD_NAME = "promised.json"
_BUF = str(Path(sys.executable).with_name("buf"))
_BUF_FOUND_FAULTS = 100


def describe(folder):
    """Without comments, so that rewording one is no change."""
    command = [_BUF, "build", "--as-file-descriptor-set", "--exclude-source-info", "--output", "-#format=json"]
    built = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    # That label is the default, and would be on nearly every line.
    return _lines(json.loads(built.stdout)).replace(', "label": "LABEL_OPTIONAL"', "") + "\n"


def breaks(folder):
    command = [_BUF, "breaking", "--against", RECORD_NAME]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode not in (0, _BUF_FOUND_FAULTS) or result.stderr:
        raise RuntimeError(f"buf cannot compare the .proto files with {RECORD_NAME}: {result.stderr or result.stdout}")
    return result.stdout.splitlines()


def is_recorded(folder):
    return json.loads(describe(folder)) == json.loads((folder / RECORD_NAME).read_text())


def _lines(value, indent=""):
    inner = indent + " "
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _lines(item, inner) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_lines(item, indent)}" for key, item in value.items()) + "}"
    return json.dumps(value)
