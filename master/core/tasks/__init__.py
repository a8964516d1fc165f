"""Tasks in the master: how they are accepted, sized, booked, updated, killed and reconciled."""
