"""The interface `CUDA`: libcuda, through the cuda-bindings of NVIDIA."""
