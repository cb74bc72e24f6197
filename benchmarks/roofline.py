"""The most arithmetic and memory traffic that this machine is seen to manage, on all cores."""

import timeit
from typing import NamedTuple

import torch

from tinycore import Tensor, TinyJit


class Roofline(NamedTuple):
    flops: float
    bytes_per_second: float

    def seconds(self, flops: float, nbytes: float) -> float:
        """The least time for this work. Data that stays in a cache can beat it."""
        return max(flops / self.flops, nbytes / self.bytes_per_second)

    def __str__(self) -> str:
        return f"roofline: {self.flops / 1e9:.0f} GFLOPS, {self.bytes_per_second / 1e9:.1f} GB/s"


def measure_roofline() -> Roofline:
    """The best of several runs, by PyTorch or tinycore, of a large matmul and of reading 512 MB."""
    square, long = torch.ones(1536, 1536), torch.ones(1 << 27)
    our_square, our_long = Tensor(square.numpy()), Tensor.ones(1 << 27).realize()
    products = [lambda: square @ square, TinyJit(lambda: our_square @ our_square)]
    rows = our_long.reshape(-1, 1 << 10)
    sums = [long.sum, TinyJit(our_long.sum), TinyJit(lambda: rows @ rows[0])]
    product, total = (
        min(min(timeit.repeat(f, number=1, repeat=8)) for f in group) for group in (products, sums)
    )
    return Roofline(2 * len(square) ** 3 / product, long.nbytes / total)
