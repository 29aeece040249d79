"""The records of a plan, which is a program as data. docs/reference.md has the format."""
