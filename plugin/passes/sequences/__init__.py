"""Passes on sequence models, for every back end: attention, padding, and the analysis of masks that both use."""
