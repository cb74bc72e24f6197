"""Matrix products, convolutions and pools, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinycore import Tensor
from tinycore_torch.operators.elementwise import scaled
from tinycore_torch.operators.table import Operands, lowers, sizes, widened

Ints = Sequence[int]
WIDENED = Operands.WIDENED

lowers("mm bmm mv dot")(Tensor.dot)


@lowers("addmm baddbmm addmv")
def add_product(bias: Tensor, x: Tensor, y: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if not x.is_floating_point():
        alpha, beta = int(alpha), int(beta)
    product = scaled(x.dot(y, dtype=widened(x.dtype)), alpha)
    return product + scaled(bias.cast(product.dtype), beta) if beta else product


@lowers("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    if transposed:
        return x.conv_transpose2d(weight, bias, groups, stride, dilation, padding, output_padding)
    return x.conv2d(weight, bias, groups, stride, dilation, padding)


@lowers("convolution_backward")
def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *geometry_and_wanted: Any
) -> tuple[Tensor, ...]:
    x, weight = x.detach(), weight.detach()
    result = convolution(x, weight, None, *geometry_and_wanted[:-1])
    return *result.gradient(x, weight, gradient=gradient), gradient.sum((0, *range(2, x.ndim)))


def _pair(given: Any) -> tuple[int, ...]:
    values = (given,) if isinstance(given, int) else tuple(given)
    return values * (2 // len(values))


@lowers("max_pool2d_with_indices")
def max_pool(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    geometry = _pair(kernel), stride or kernel, dilation, padding, ceil_mode
    return x.max_pool2d(*geometry, return_indices=True)


@lowers("max_pool2d_with_indices_backward", WIDENED)
def max_pool_backward(gradient: Tensor, x: Tensor, *geometry_and_indices: Any) -> Tensor:
    indices, planes = geometry_and_indices[-1].flatten(-2), x.zeros_like().flatten(-2)
    return planes.scatter_reduce(-1, indices, gradient.flatten(-2), "sum").reshape(x.shape)


@lowers("avg_pool2d", WIDENED)
def average_pool(
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    if divisor is not None or not x.is_floating_point():
        raise NotImplementedError("divisor_override or integers")
    return x.avg_pool2d(_pair(kernel), stride or kernel, 1, padding, ceil_mode, count_include_pad)


@lowers("avg_pool2d_backward", WIDENED)
def average_pool_backward(gradient: Tensor, x: Tensor, *geometry: Any) -> Tensor:
    x = x.detach()
    return average_pool(x, *geometry).gradient(x, gradient=gradient)[0]


@lowers("_adaptive_avg_pool2d", WIDENED)
def adaptive_average_pool(x: Tensor, result: Ints) -> Tensor:
    plane = sizes(x)[-2:]
    if not all(result) or any(size % count for size, count in zip(plane, result)):
        raise NotImplementedError("windows of unequal sizes")
    return average_pool(x, [size // count for size, count in zip(plane, result)])


@lowers("_adaptive_avg_pool2d_backward", WIDENED)
def adaptive_average_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
    x = x.detach()
    return adaptive_average_pool(x, sizes(gradient)[-2:]).gradient(x, gradient=gradient)[0]
