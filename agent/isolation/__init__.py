"""What keeps tasks apart: their Unix users, their memory and CPU limits, and the cgroups that enforce those."""
