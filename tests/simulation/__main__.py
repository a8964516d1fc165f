"""Runs many seeds on all cores, or replays one with a trace."""

import argparse
import multiprocessing
import sys
import traceback
from collections import Counter

from tests.simulation.run import run_seed


def _attempt(seed):
    try:
        return seed, run_seed(seed), None
    except Exception as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        return seed, Counter(), f"{where.name}: {error!r:.300}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--seed", type=int, help="replay this one, printing every message")
    parser.add_argument("--processes", type=int, help="how many to run them in, by default one for each core")
    options = parser.parse_args()
    if options.seed is not None:
        run_seed(options.seed, trace=True)
        return 0
    total, failures = Counter(), 0
    with multiprocessing.Pool(options.processes) as pool:
        for seed, seen, failure in pool.imap(_attempt, range(options.first, options.first + options.seeds), 10):
            total += seen
            if failure:
                failures += 1
                print(f"seed {seed} failed in {failure}", flush=True)
    for what, count in sorted(total.items()):
        print(f"{count:>10,} {what}")
    print(f"{options.seeds - failures:,} of {options.seeds:,} seeds passed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
