"""The graph that every route shares, and the analyses and tools that work on it."""
