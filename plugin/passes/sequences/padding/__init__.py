"""The passes that keep work off padding, by computing sequences at their tokens only."""
