"""Decides which of a bundle's certified policies this machine may serve."""
