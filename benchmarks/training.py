"""A jitted AdamW step of the examples' two nets, against the same step in eager PyTorch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_nets
from roofline import Roofline, measure_roofline
from timing import race

from tinycore import GlobalCounters, Tensor, TinyJit, nn

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import char_transformer
import mnist


def compare(
    name: str,
    roofline: Roofline,
    model: object,
    train_step: Callable[..., Tensor],
    peer: Callable[..., float],
    *batch: Any,
) -> None:
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model))
    step = TinyJit(functools.partial(train_step, model, optimizer))
    ours, theirs = [Tensor(x) for x in batch], [torch.tensor(x) for x in batch]
    for _ in range(3):
        GlobalCounters.reset()
        np.testing.assert_allclose(step(*ours).item(), peer(*theirs), rtol=5e-3)
    least = roofline.seconds(GlobalCounters.global_ops, GlobalCounters.global_mem)
    seconds = race({"ours": lambda: step(*ours).item(), "theirs": lambda: peer(*theirs)})
    print(
        f"{name:<34} tinycore {seconds['ours'] * 1e3:7.1f} ms   PyTorch "
        f"{seconds['theirs'] * 1e3:7.1f} ms   {seconds['theirs'] / seconds['ours']:.2f}x its speed"
        f"   {least / seconds['ours']:.0%} of the roofline"
    )


def main() -> None:
    random = np.random.default_rng(0)
    roofline = measure_roofline()
    Tensor.manual_seed(0)

    net = mnist.ConvNet()
    peer = torch_nets.adamw_step(torch_nets.conv_net, torch_nets.state_of(net))
    images, labels = random.integers(0, 256, (128, 28, 28), np.uint8), random.integers(0, 10, 128)
    compare("conv net, 128 images", roofline, net, mnist.train_step, peer, images, labels)

    model = char_transformer.Transformer(letters=96, dropout=0)
    peer = torch_nets.adamw_step(torch_nets.transformer, torch_nets.state_of(model), max_norm=1)
    ids = random.integers(0, 96, (2, 32, 64), np.int32)
    compare(
        "transformer, 32 x 64 characters", roofline, model, char_transformer.train_step, peer, *ids
    )


if __name__ == "__main__":
    main()
