"""`evenhand backup` and `evenhand restore`."""
