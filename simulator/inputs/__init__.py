"""Where a workload comes from: files in the formats of docs/reference/workload-files.md, or the generated example."""

from evenhand.simulator.inputs.example import write_example as write_example
from evenhand.simulator.inputs.reading import read_workload as read_workload
