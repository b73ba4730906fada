"""Serves on a GPU: padded batches in shape buckets, bound to buffers that never move."""
