"""Fine-tunes a generator for early exits, and saves it as an ordinary checkpoint."""
