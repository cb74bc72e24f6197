"""Has tinygrad compile a square matmul. With DEBUG=4 it prints the source.

Usage: tinygrad_matmul.py SIZE [DTYPE]
"""

import sys

from tinygrad import Tensor, dtypes

size, dtype = int(sys.argv[1]), getattr(dtypes, [*sys.argv[2:], "bfloat16"][0])
a, b = (Tensor.empty(size, size, dtype=dtype) for _ in range(2))
(a @ b).realize()
