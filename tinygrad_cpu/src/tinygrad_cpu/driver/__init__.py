"""Memory, threads and launches."""
