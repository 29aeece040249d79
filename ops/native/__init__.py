"""The native CPU kernels, and how they are built and called."""
