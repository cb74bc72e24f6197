"""Runs programs on the compute DSP, through Linux's FastRPC driver."""
