"""`offramp doctor`: what this machine has, and whether each backend computes correctly on it."""
