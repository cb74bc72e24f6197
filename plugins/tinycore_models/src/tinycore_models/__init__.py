"""Pretrained models in plain Tensor code, and the `tinycore generate` command."""
