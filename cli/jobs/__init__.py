"""What `evenhand job` is made of, and the part of jobs in `why` and `top`."""
