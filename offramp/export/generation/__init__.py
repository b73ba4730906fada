"""Exports a text generator: its graphs, its exits and its vocabulary screen."""
