"""Model repositories for Triton Inference Server. The back end itself is in ops/native/triton_server."""
