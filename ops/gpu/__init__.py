"""Kernels in the Triton language, as operators that Inductor builds into a stage. Only a GPU's stages import them."""
