"""Measures how far a served result is from the original's."""
