import json
import logging
import os
import signal
from datetime import datetime

from evenhand.cli.serve.logs import DroppingHandler, JsonFormatter
from tests.cli.shell import finish


def test_a_log_that_nobody_reads_drops_lines_and_says_how_many():
    reading, writing = os.pipe()
    handler, count = DroppingHandler(writing), 40_000
    for _ in range(count):
        handler.emit(logging.makeLogRecord({"msg": "x" * 100}))
    kept = dropped = 0
    with open(reading) as lines:
        while kept + dropped < count:
            line = lines.readline()
            kept += line.startswith("x")
            dropped += int(line.split()[0]) if "dropped" in line else 0
            if not handler._waiting.qsize():
                handler.emit(logging.makeLogRecord({"msg": "a later line"}))
    handler.close()
    assert kept + dropped == count and dropped > 0


def test_a_traceback_stays_inside_its_json_line():
    error = ValueError("one\ntwo")
    line = JsonFormatter().format(logging.makeLogRecord({"msg": "\x1b[2J", "exc_info": (ValueError, error, None)}))
    assert line.isprintable()
    assert (json.loads(line)["message"], json.loads(line)["traceback"]) == ("\x1b[2J", "ValueError: one\ntwo")


def test_with_json_every_line_on_standard_error_is_an_object(shell):
    master = shell.master("--log-format", "json", "--no-http")
    agent = shell.agent("--log-format", "json", "--id", "n1", "--resources", "cpus:1")
    shell.ask(lambda operator: operator.remove_agent("n1"))
    of_agent = [json.loads(line) for line in finish(agent).stderr.splitlines()]
    master.send_signal(signal.SIGINT)
    of_master = [json.loads(line) for line in finish(master).stderr.splitlines()]
    assert all(datetime.fromisoformat(line["time"]).tzinfo and line["logger"] for line in of_master + of_agent)
    assert (of_agent[-1]["level"], "removed agent n1" in of_agent[-1]["message"]) == ("error", True)
    (removal,) = [line for line in of_master if line.get("kind") == "agent.removed"]
    assert (removal["level"], removal["agent_id"], removal["actor"]) == ("info", "n1", "admin")
    assert "dashboard" not in str(master.greeting)
