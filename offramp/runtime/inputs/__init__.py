"""Checks a caller's inputs, and turns texts into tokens."""
