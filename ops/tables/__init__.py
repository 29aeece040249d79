"""Embedding tables: their formats, where their rows lie, and reading and writing them."""
