"""Judging results: made-up batches, comparisons that allow for rounding, and the check of each route."""
