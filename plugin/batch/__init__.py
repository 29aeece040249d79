"""TorchRec's containers to plain tensors and back, and the schema that describes them."""
