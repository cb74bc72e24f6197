"""The OpenCL back end of tinycore."""
