"""The device, and its two interfaces: libcuda, and the kernel driver itself."""

import sys

LIBCUDA = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
