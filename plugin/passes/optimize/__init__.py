"""The optimize stage: algebra that saves work on every route."""
