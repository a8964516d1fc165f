"""Which agent serves a grant."""
