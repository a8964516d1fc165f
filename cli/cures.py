"""The cures that only the command line knows of.

Several errors share a code, so some are told apart by their words. Those that come from a master must stay, since a
released command line meets later masters: tests/compatibility/test_wording.py pins them.
"""

import re

from evenhand.model import ErrorCode, EvenhandError


def cure_for(error: EvenhandError) -> str | None:
    if error.code is ErrorCode.UNAVAILABLE and error.message.startswith("no master answers with TLS"):
        return (
            "Upgrade an older master. For one with --insecure, put insecure = true in the config, and no fingerprint."
        )
    if error.code is ErrorCode.NOT_LEADER:
        return "List every master, with commas between them, in --master or in the config file."
    if error.code is ErrorCode.FORBIDDEN and "may not use the role" in error.message:
        return "Name one of your roles with --role."
    if error.code is ErrorCode.FORBIDDEN and not error.message.startswith("another agent"):
        return "See your rights with `evenhand token whoami`; an admin gives others with `evenhand token create`."
    if error.code is ErrorCode.UNAVAILABLE and error.message.startswith("no master"):
        return "Start one with `evenhand up`, or name a running one with --master or EVENHAND_CONFIG."
    if error.code is ErrorCode.UNAVAILABLE and error.message.endswith("JobsService', is away"):
        return "An admin starts it with `evenhand serve jobs`, or with `evenhand up` without --no-jobs."
    if error.code is ErrorCode.CONFLICT and re.search(r"\bforc(e|ing) (it|the)\b", error.message):
        return "Add --force to do it anyway."
    return None
