"""ResNet-18 and ResNet-50 inference at 224 x 224, against the same code in eager PyTorch."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from roofline import measure_roofline
from timing import race

from tinycore import GlobalCounters, Tensor, TinyJit, nn

DEPTHS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class ConvNorm:
    """A convolution and a batch norm, with the same random weights in both libraries."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.norm = nn.BatchNorm(outputs)
        self.norm.running_mean.assign(Tensor.randn(outputs) / 10)
        self.norm.running_var.assign(Tensor.rand(outputs) / 2 + 0.2)
        self.peer = torch.nn.Sequential(
            torch.nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
            torch.nn.BatchNorm2d(outputs),
        ).eval()
        state = nn.state.get_state_dict([self.conv, self.norm])
        self.peer.load_state_dict({key: torch.tensor(x.numpy()) for key, x in state.items()})

    def __call__(self, x: Any) -> Any:
        return self.norm(self.conv(x)) if isinstance(x, Tensor) else self.peer(x)


def relu(x: Any) -> Any:
    return x.relu() if isinstance(x, Tensor) else x.relu_()


class ResNet:
    def __init__(self, depth: int) -> None:
        self.stem, inputs = ConvNorm(3, 64, 7, 2), 64
        self.blocks: list[tuple[list[ConvNorm], ConvNorm | None]] = []
        for stage, count in enumerate(DEPTHS[depth]):
            width = 64 << stage
            outputs = width if depth == 18 else 4 * width
            for stride in [1 + (stage > 0)] + [1] * (count - 1):
                shapes = [(inputs, width, 3, stride), (width, width, 3)]
                if depth == 50:
                    shapes = [(inputs, width, 1), (width, width, 3, stride), (width, outputs, 1)]
                shortcut = None if inputs == outputs else ConvNorm(inputs, outputs, 1, stride)
                self.blocks.append(([ConvNorm(*shape) for shape in shapes], shortcut))
                inputs = outputs
        self.head = Tensor.randn(1000, inputs) / inputs
        self.peer_head = torch.tensor(self.head.numpy())

    def __call__(self, x: Any) -> Any:
        ours = isinstance(x, Tensor)
        x = relu(self.stem(x))
        x = x.max_pool2d((3, 3), 2, padding=1) if ours else F.max_pool2d(x, 3, 2, 1)
        for layers, shortcut in self.blocks:
            change = x
            for layer in layers[:-1]:
                change = relu(layer(change))
            change = layers[-1](change)
            change += x if shortcut is None else shortcut(x)
            x = relu(change)
        return x.mean((2, 3)) @ (self.head if ours else self.peer_head).T


def compare(model: ResNet, batch: int) -> tuple[dict[str, float], tuple[int, int]]:
    images = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
    jitted, ours, theirs = TinyJit(model), Tensor(images), torch.tensor(images)
    expected = model(theirs).numpy()
    for _ in range(3):
        GlobalCounters.reset()
        np.testing.assert_allclose(jitted(ours).numpy(), expected, atol=1e-4 * abs(expected).max())
    work = GlobalCounters.global_ops, GlobalCounters.global_mem
    return race({"ours": lambda: jitted(ours), "theirs": lambda: model(theirs)}), work


def main() -> None:
    torch.set_grad_enabled(False)
    roofline = measure_roofline()
    for depth in DEPTHS:
        model = ResNet(depth)
        for batch in (1, 8):
            seconds, work = compare(model, batch)
            ours, theirs = seconds["ours"], seconds["theirs"]
            print(
                f"ResNet-{depth}, batch {batch}   tinycore {ours * 1e3:7.1f} ms   "
                f"PyTorch {theirs * 1e3:7.1f} ms   {theirs / ours:.2f}x its speed   "
                f"{roofline.seconds(*work) / ours:.0%} of the roofline",
                flush=True,
            )


if __name__ == "__main__":
    main()
