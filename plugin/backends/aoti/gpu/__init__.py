"""Rewriting a stage for a GPU to call the kernels of `ops.gpu`. It imports Triton, which a CPU need not have."""
