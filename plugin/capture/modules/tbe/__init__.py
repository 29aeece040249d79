"""FBGEMM's table-batched embedding (TBE) for inference."""
