"""A portable graph as an ONNX file."""
