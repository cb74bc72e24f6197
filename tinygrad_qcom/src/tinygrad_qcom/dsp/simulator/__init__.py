"""Stands in for the FastRPC driver and the DSP's firmware, in front of `qemu-hexagon`."""
