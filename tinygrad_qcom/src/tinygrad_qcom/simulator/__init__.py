"""A strict stand-in for KGSL and an Adreno, which runs the real packets and machine code."""
