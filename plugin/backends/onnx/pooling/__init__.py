"""Pooled lookups in ONNX, which has no segmented sum, and runs a Loop or a scatter far too slowly."""
