"""The NVIDIA back end of tinycore: Turing to Blackwell."""
