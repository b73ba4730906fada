"""Runs a generator on the CPU, with packed tokens and a cache that is written in place."""
