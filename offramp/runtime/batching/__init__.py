"""Dynamic batching: requests that are waiting share batches, and each is answered when done."""
