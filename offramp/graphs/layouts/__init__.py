"""How a batch's tokens lie in a tensor: packed on the CPU, and padded on a GPU."""
