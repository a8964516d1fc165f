"""Offers in the master: how they are made and taken back, back-offs after a decline, and holds."""
