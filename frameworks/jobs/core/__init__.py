"""The decisions of the jobs framework: what to launch, stop and store. It does no I/O and reads no clock."""
