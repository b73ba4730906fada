"""Greedy text generation with an exit for each token."""
