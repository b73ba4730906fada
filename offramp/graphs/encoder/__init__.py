"""An encoder's graphs: its embedding, its exit heads, its classifier and its stages."""
