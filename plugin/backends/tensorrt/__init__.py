"""The dense part through Torch-TensorRT."""
