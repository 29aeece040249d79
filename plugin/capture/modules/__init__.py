"""Traceable forms of TorchRec's, FBGEMM's and torch's own modules and containers."""
