"""Trains the exit heads."""
