"""The chips, and kernels compiled to their code objects."""
