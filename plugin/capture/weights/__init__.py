"""How a model's parameters, buffers and cached tensors relate to the graph's weights."""
