"""Serves an encoder: each row runs the layers until an exit head is confident."""
