"""`evenhand simulate`."""
