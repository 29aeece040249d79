"""The table of operators that are tested and documented, with their samples and references."""
