"""The layouts that the kernel and the hardware define, under the names of their C headers."""
