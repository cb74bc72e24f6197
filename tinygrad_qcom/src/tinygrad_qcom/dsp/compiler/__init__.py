"""From a kernel to a shared object of Hexagon code."""
