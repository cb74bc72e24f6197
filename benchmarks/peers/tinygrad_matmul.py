"""Has tinygrad compile a square bfloat16 matmul. With DEBUG=4 it prints the source.

Usage: tinygrad_matmul.py SIZE
"""

import sys

from tinygrad import Tensor, dtypes

size = int(sys.argv[1])
a, b = (Tensor.empty(size, size, dtype=dtypes.bfloat16) for _ in range(2))
(a @ b).realize()
