"""Tracing a model: the example call, what is substituted meanwhile, and the search for valid shapes."""
