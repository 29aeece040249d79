"""The canonicalize stage: many spellings of a computation to one."""
