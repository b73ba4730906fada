"""Checks live traffic against the original."""
