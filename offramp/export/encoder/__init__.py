"""Exports an encoder: its graphs, its int8 weights, its exit heads and its pruned levels."""
