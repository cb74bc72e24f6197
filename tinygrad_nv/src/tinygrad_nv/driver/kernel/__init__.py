"""The interface `KERNEL`: /dev/nvidia* with no library between."""
