"""Runs machine code."""
