"""The files that recexport writes and reads."""
