"""Convolution layers. A tuple for `kernel_size` gives any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tinycore.nn.linear import uniform_for
from tinycore.tensor.tensor import Tensor

Sizes = int | Sequence[int]


def _per_axis(sizes: Sizes, axes: int) -> tuple[int, ...]:
    return (sizes,) * axes if isinstance(sizes, int) else tuple(sizes)


def _named_padding(name: str, kernel: Sequence[int], stride: Sizes, dilation: Sizes) -> Sizes:
    """(before, after) for each axis from the last, flattened."""
    if name.lower() == "valid":
        return 0
    if name.lower() != "same":
        raise ValueError(f"padding must be numbers, 'same' or 'valid', not {name!r}")
    if set(_per_axis(stride, 1)) != {1}:
        raise ValueError(f"padding='same' needs a stride of 1, not {stride}")
    spans = [step * (size - 1) for size, step in zip(kernel, _per_axis(dilation, len(kernel)))]
    return tuple([side for span in reversed(spans) for side in (span // 2, span - span // 2)])


def _check_groups(in_channels: int, out_channels: int, groups: int) -> None:
    if groups < 1 or in_channels % groups or out_channels % groups:
        raise ValueError(
            f"{in_channels} input and {out_channels} output channels do not split into "
            f"{groups} groups"
        )


class Conv2d:
    """A convolution of (batch, channels, *space). `padding` may be "same" or "valid"."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        _check_groups(in_channels, out_channels, groups)
        self.kernel_size = _per_axis(kernel_size, 2)
        if isinstance(padding, str):
            padding = _named_padding(padding, self.kernel_size, stride, dilation)
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups
        fan_in = in_channels * math.prod(self.kernel_size)
        self.weight = uniform_for(
            fan_in, *self._channels(in_channels, out_channels), *self.kernel_size
        )
        self.bias = uniform_for(fan_in, out_channels) if bias else None

    def _channels(self, in_channels: int, out_channels: int) -> tuple[int, int]:
        return out_channels, in_channels // self.groups

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding
        )


class ConvTranspose2d(Conv2d):
    """The transpose of a convolution. `output_padding` lengthens each axis at its end."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        self.output_padding = output_padding

    def _channels(self, in_channels: int, out_channels: int) -> tuple[int, int]:
        return in_channels, out_channels // self.groups

    def __call__(self, x: Tensor) -> Tensor:
        geometry = (self.stride, self.dilation, self.padding, self.output_padding)
        return x.conv_transpose2d(self.weight, self.bias, self.groups, *geometry)


def Conv1d(
    in_channels: int,
    out_channels: int,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    bias: bool = True,
) -> Conv2d:
    """A convolution of (batch, channels, length)."""
    kernel = _per_axis(kernel_size, 1)
    return Conv2d(in_channels, out_channels, kernel, stride, padding, dilation, groups, bias)


def ConvTranspose1d(
    in_channels: int,
    out_channels: int,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    bias: bool = True,
) -> ConvTranspose2d:
    """The transpose of a convolution of (batch, channels, length)."""
    kernel = _per_axis(kernel_size, 1)
    return ConvTranspose2d(
        in_channels, out_channels, kernel, stride, padding, output_padding, dilation, groups, bias
    )
