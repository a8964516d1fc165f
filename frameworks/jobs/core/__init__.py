"""Decides what to launch, stop and store. It does no I/O and reads no clock."""
