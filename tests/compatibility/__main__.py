"""Compares the .proto files with `proto/promised.json` for `make lint`, and writes that file for `make promise`."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

PROTO = Path(__file__).parents[2] / "proto"
RECORD_NAME = "promised.json"
_BUF = str(Path(sys.executable).with_name("buf"))
_BUF_FOUND_FAULTS = 100


def breaks(folder):
    command = [_BUF, "breaking", "--against", RECORD_NAME]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode not in (0, _BUF_FOUND_FAULTS) or result.stderr:
        raise RuntimeError(f"buf cannot compare the .proto files with {RECORD_NAME}: {result.stderr or result.stdout}")
    return result.stdout


def record(folder):
    """A descriptor set without comments and with one field to a line, so that its differences can be read."""
    command = [_BUF, "build", "--as-file-descriptor-set", "--exclude-source-info", "--output", "-#format=json"]
    built = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    # That label is the default, and would be on nearly every line.
    text = _lines(json.loads(built.stdout)).replace(', "label": "LABEL_OPTIONAL"', "")
    (folder / RECORD_NAME).write_text(text + "\n")


def _lines(value, indent=""):
    inner = indent + " "
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return "[\n" + ",\n".join(inner + _lines(item, inner) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_lines(item, indent)}" for key, item in value.items()) + "}"
    return json.dumps(value)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compatibility", description=__doc__)
    parser.add_argument("action", choices=["check-protobuf", "record"])
    if parser.parse_args().action == "record":
        record(PROTO)
    elif found := breaks(PROTO):
        sys.exit(f"{found}This breaks a promise; see docs/compatibility.md.")


if __name__ == "__main__":
    main()
