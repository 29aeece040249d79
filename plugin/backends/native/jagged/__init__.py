"""The passes that keep work off padding: attention as one call, and sequences as their tokens."""
