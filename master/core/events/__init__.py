"""What has happened in the cluster: the history of events, and running totals."""
