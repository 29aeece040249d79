"""Each operator that the native engine takes, as steps of a plan."""
