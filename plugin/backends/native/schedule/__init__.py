"""The schedule stage: where each node runs, and in which order."""
