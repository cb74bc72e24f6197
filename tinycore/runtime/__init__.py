"""Devices and their plugins, buffers, compiled programs, and running command lists."""
