"""The back ends that the core brings. They register as any other does."""
