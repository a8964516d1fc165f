"""`make lint` checks the protobuf API with this, and `make promise` records the whole public surface."""

import argparse
import sys

from tests.compatibility import protobuf_api

_BREAKS = "These changes break what programs were promised. Undo them; docs/compatibility.md says what may change."


def check_protobuf(folder):
    """What is wrong, or nothing."""
    if found := protobuf_api.breaks(folder):
        return "\n".join([*found, _BREAKS])
    if not protobuf_api.is_recorded(folder):
        return "The .proto files have additions that nothing protects yet: run `make promise`, and commit the result."
    return ""


def record(folder, text_file, describe, *, allow_breaks):
    """Writes both records or neither. Returns the refusal, or nothing."""
    from tests.compatibility import surface

    descriptors, lines = protobuf_api.describe(folder), describe()
    found = protobuf_api.breaks(folder) + surface.breaks(text_file.read_text().splitlines(), lines)
    if found and not allow_breaks:
        return "\n".join([*found, _BREAKS, "If none of that was ever released, run `make promise ALLOW_BREAKS=1`."])
    print(*found, "Recorded. Review the difference, and commit it.", sep="\n")
    (folder / protobuf_api.RECORD_NAME).write_text(descriptors)
    text_file.write_text("".join(f"{line}\n" for line in lines))
    return ""


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compatibility", description=__doc__)
    parser.add_argument("action", choices=["check-protobuf", "record"])
    parser.add_argument("--allow-breaks", action="store_true")
    options = parser.parse_args()
    if options.action == "check-protobuf":
        return check_protobuf(protobuf_api.PROTO)
    # Not above, since it imports all of Evenhand.
    from tests.compatibility import surface

    return record(protobuf_api.PROTO, surface.RECORD, surface.describe, allow_breaks=options.allow_breaks)


if __name__ == "__main__":
    sys.exit(main() or 0)
