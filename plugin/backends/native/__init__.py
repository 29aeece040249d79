"""The tuned CPU path: row-wise regions of the graph become plans for the native kernels."""
