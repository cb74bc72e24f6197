"""The driver of Adreno GPUs, on the kernel's KGSL interface."""
