"""Frameworks in the master: how they subscribe and fail over, their calls, and what they may keep and publish."""
