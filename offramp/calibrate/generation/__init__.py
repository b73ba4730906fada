"""Calibrates a generator on texts that the exported runtime really decodes."""
