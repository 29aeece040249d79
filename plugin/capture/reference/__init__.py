"""The eager model as the reference that its program must agree with."""
