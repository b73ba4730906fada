"""Graphs for text generation: the spec of a generator, and its stages."""
