"""Narrower copies of an encoder: fewer attention heads and feed-forward neurons, refitted."""
