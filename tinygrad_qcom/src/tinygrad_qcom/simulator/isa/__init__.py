"""Executes ir3 machine code, all work items at once."""
