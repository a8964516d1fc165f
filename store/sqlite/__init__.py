"""The embedded back end: a SQLite database in the state folder."""
