"""Services: instances that are kept running, and their rolling updates."""
