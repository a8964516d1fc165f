"""What operators do and see: changes to roles, agents and tasks, previews, and listings."""
