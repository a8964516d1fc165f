"""What `evenhand job` and `evenhand why JOB` are made of."""
