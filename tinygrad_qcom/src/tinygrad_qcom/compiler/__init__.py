"""Compilers for Adreno. They need no device."""
