"""Keeping the model's Python on the path that it takes in eager, and noticing where a trace cannot."""
