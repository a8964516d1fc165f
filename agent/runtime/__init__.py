"""The agent's side of running tasks: checks before a start, starting supervisors, and watching or adopting them."""
