import logging
import os

from evenhand.cli.logs import DroppingHandler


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
