"""The device, and its two interfaces: libcuda, and the kernel driver itself."""
