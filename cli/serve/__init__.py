"""The commands that run a server in the foreground: `evenhand up` and `evenhand serve`."""
