"""A network shaped like MobileNetV2 (Sandler et al., 2018) in 8 bits, with made-up weights.

It is integers throughout, so every device must give the same bytes. Channels come last. Activations
are unsigned after a ReLU, which their clip is, and signed in the bottlenecks.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tinycore import Tensor, dtypes
from tinycore.backend import DType

# Expansion, channels, blocks, and the stride of the first block.
_STAGES = (
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2),
    (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
)  # fmt: skip
_WEIGHT_SPREAD = 32
Layer = Callable[[Tensor], Tensor]


def _narrowed(x: Tensor, dtype: DType) -> Tensor:
    return x.clip(dtype.min, dtype.max).cast(dtype).contiguous()


def quantized_mobilenet(device: str, width: float = 1.0, classes: int = 1000) -> Layer:
    """The function from uint8 images, `(batch, height, width, 3)`, to int32 logits."""
    random = np.random.default_rng(0)

    def constant(array: np.ndarray, dtype: type) -> Tensor:
        return Tensor(array.round().astype(dtype), device=device).realize()

    def weights(*shape: int) -> Tensor:
        return constant(random.normal(0, _WEIGHT_SPREAD, shape).clip(-127, 127), np.int8)

    def scaled(channels: int) -> int:
        return max(8, round(channels * width / 8) * 8)

    def convolution(
        inputs: int,
        outputs: int,
        size: int = 1,
        stride: int = 1,
        groups: int = 1,
        relu: bool = True,
    ) -> Layer:
        """Its int32 sums, rescaled by a fixed-point factor for each channel."""
        if groups == 1:
            weight = weights(outputs, size, size, inputs).permute(0, 3, 1, 2)
        else:
            weight = weights(size, size, 1, outputs).permute(3, 2, 0, 1)
        spread = _WEIGHT_SPREAD * math.sqrt(size * size * inputs / groups / (2 if relu else 0.8))
        shift = math.ceil(math.log2(spread)) + 8
        factor = constant(random.uniform(0.8, 1.2, outputs) * 2**shift / spread, np.int32)
        bias = constant(random.normal(0, 4 * spread, outputs), np.int32)

        def layer(x: Tensor) -> Tensor:
            sums = x.permute(0, 3, 1, 2).conv2d(
                weight, groups=groups, stride=stride, padding=size // 2, dtype=dtypes.int32
            )
            x = (sums.permute(0, 2, 3, 1) + bias) * factor + (1 << shift - 1) >> shift
            return _narrowed(x, dtypes.uint8) if relu else x

        return layer

    def block(inputs: int, outputs: int, expansion: int, stride: int) -> Layer:
        inner = inputs * expansion
        steps = [convolution(inputs, inner)] if expansion > 1 else []
        steps += [
            convolution(inner, inner, 3, stride, inner),
            convolution(inner, outputs, relu=False),
        ]
        if stride == 1 and inputs == outputs:
            return lambda x: _narrowed(x.sequential(steps) + x.int(), dtypes.int8)
        return lambda x: _narrowed(x.sequential(steps), dtypes.int8)

    channels = scaled(32)
    layers = [convolution(3, channels, 3, 2)]
    for expansion, outputs, count, stride in _STAGES:
        for number in range(count):
            layers.append(block(channels, scaled(outputs), expansion, 1 if number else stride))
            channels = scaled(outputs)
    layers.append(convolution(channels, scaled(1280)))
    last = weights(classes, scaled(1280))

    def network(x: Tensor) -> Tensor:
        x = x.sequential(layers)
        means = x.sum((1, 2), dtype=dtypes.int32) // (x.shape[1] * x.shape[2])
        return _narrowed(means, dtypes.uint8).matmul(last.T, dtype=dtypes.int32)

    return network
