"""The books: who holds what, who may have what, and who wants what."""
