"""Resources as packed integers."""
