"""`evenhand top`."""
