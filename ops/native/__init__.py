"""The C library that runs plans on a CPU, and Python's way to call it."""
