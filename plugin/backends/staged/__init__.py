"""A program as sparse and dense stages, each on its own device and back end."""
