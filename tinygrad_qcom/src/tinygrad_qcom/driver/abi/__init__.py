"""What the kernel and the hardware define. The tests compare it with their own sources."""
