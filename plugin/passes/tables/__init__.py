"""Passes over embedding tables and their lookups."""
