"""Scenario files, which `evenhand replay` runs on the real allocator; tests/scenarios/README.md describes them."""

from evenhand.simulator.scenarios.runner import replay as replay
from evenhand.simulator.scenarios.runner import replay_file as replay_file
