"""A matrix product."""

from tinycore import Tensor, dtypes
from tinycore_tiles import Global, Program, kernel


@kernel
def matmul_kernel(t: Program, out: Global, a: Global, b: Global) -> None:
    (m, n), k = out.shape, a.shape[1]
    rows, columns, depth = t.block(m, n, k)
    i, j = t.grid(-(-m // rows), -(-n // columns))
    left, right = t.shared(rows, depth, a.dtype), t.shared(depth, columns, b.dtype)
    total = t.registers(rows, columns, dtype=out.dtype)
    for step in t.loop(-(-k // depth)):
        left.load(a, i * rows, step * depth)
        right.load(b, step * depth, j * columns)
        total.mma(left, right)
    total.store(out, i * rows, j * columns)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, summed and returned in 32 bits."""
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"{a.shape} and {b.shape} are not matrices that can be multiplied")
    dtype = dtypes.float32 if dtypes.is_float(a.dtype) else dtypes.int32
    return matmul_kernel(Tensor.empty(a.shape[0], b.shape[1], dtype=dtype, device=a.device), a, b)
