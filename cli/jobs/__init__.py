"""`evenhand job`, and the part that jobs have in other commands."""
