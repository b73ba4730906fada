"""Prepares a certified bundle for its servers: slim copies and TensorRT plans."""
