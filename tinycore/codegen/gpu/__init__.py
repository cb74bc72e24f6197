"""The schedule that all GPUs share. It knows a machine only by its `Target`."""
