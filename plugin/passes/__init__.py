"""Graph rewrites, one to a file. `pipeline` holds their order."""
