"""Targets, loop schedules, and LLVM."""
