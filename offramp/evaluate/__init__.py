"""`offramp evaluate`: compares what a bundle serves with its original, on a file."""
