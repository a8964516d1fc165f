"""The master over HTTP: health, metrics and the dashboard."""
