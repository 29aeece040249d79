"""From a model to a graph: traceable forms of TorchRec's modules and containers."""
