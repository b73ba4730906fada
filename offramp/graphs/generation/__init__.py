"""A generator's graphs: its encoder, the stages of its decoder, and its vocabulary."""
