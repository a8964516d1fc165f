"""Evenhand's benchmarks; docs/performance.md gives the method. Run `python -m benchmarks --help`."""
