"""The room that jobs wait for, and how the master is asked for it."""
