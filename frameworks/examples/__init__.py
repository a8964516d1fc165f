"""Sample frameworks, to read and to copy. Run one with `python -m evenhand.frameworks.examples.NAME --help`."""
