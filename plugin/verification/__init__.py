"""Comparing a program with its model."""
