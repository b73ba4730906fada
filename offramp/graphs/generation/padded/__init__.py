"""A generator's graphs for a GPU, in the padded layout."""
