"""What FBGEMM's operators need in order to trace. Importing this package imports no torch."""
