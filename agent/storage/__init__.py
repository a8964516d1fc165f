"""What the agent keeps in its work dir: task records, task folders, and the archive of forgotten tasks."""
