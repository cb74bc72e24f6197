"""Trains a small conv net on a folder of MNIST-format files, gzipped or not.

python examples/mnist.py /usr/share/datasets/fashion-mnist
"""

from __future__ import annotations

import argparse
import gzip
import math
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
from tqdm import trange

from tinycore import Tensor, TinyJit, nn


def read_idx(folder: Path, name: str, rank: int) -> Tensor:
    """An IDX file of bytes: a magic number, the big-endian size of each axis, the data."""
    stem = f"{name}-idx{rank}-ubyte"
    names = [x + suffix for x in (stem, stem.replace("-idx", ".idx")) for suffix in ("", ".gz")]
    path = next((folder / x for x in names if (folder / x).is_file()), None)
    if path is None:
        raise FileNotFoundError(f"{folder} has neither {stem} nor {stem}.gz")
    data, start = path.read_bytes(), 4 + 4 * rank
    try:
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    shape = struct.unpack(f">{rank}I", data[4:start].ljust(4 * rank))
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) != start + math.prod(shape):
        raise ValueError(f"{path} is cut short, or is not an IDX file of bytes with {rank} axes")
    return Tensor(np.frombuffer(data, np.uint8, offset=start).reshape(shape))


def read_set(folder: Path, name: str) -> tuple[Tensor, Tensor]:
    images, labels = read_idx(folder, f"{name}-images", 3), read_idx(folder, f"{name}-labels", 1)
    if not len(labels) or images.shape != (len(labels), 28, 28):
        raise ValueError(f"{folder} has {len(labels)} {name} labels and images of {images.shape}")
    return images, labels


class ConvNet:
    def __init__(self, classes: int = 10) -> None:
        self.conv1, self.norm1 = nn.Conv2d(1, 32, 3, padding=1, bias=False), nn.BatchNorm(32)
        self.conv2, self.norm2 = nn.Conv2d(32, 64, 3, padding=1, bias=False), nn.BatchNorm(64)
        self.hidden, self.output = nn.Linear(64 * 7 * 7, 128), nn.Linear(128, classes)

    def __call__(self, images: Tensor) -> Tensor:
        x = images.unsqueeze(1) / 255
        x = self.norm1(self.conv1(x)).relu().max_pool2d()
        x = self.norm2(self.conv2(x)).relu().max_pool2d()
        return self.output(self.hidden(x.flatten(1)).relu())


@Tensor.train()
def train_step(model: ConvNet, optimizer: nn.optim.Optimizer, x: Tensor, y: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss = model(x).sparse_categorical_crossentropy(y).backward()
    optimizer.step()
    return loss


def train(folder: Path, epochs: int = 3, batch: int = 128) -> float:
    """Returns the accuracy on the test set."""
    images, labels = read_set(folder, "train")
    test_images, test_labels = read_set(folder, "t10k")
    Tensor.manual_seed(0)
    model, batch = ConvNet(classes=int(labels.max()) + 1), min(batch, len(labels))
    optimizer = nn.optim.AdamW(nn.state.get_parameters(model))
    steps = len(labels) // batch
    schedule = nn.optim.OneCycleLR(optimizer, max_lr=3e-3, total_steps=epochs * steps)

    @TinyJit
    def step(chosen: Tensor) -> Tensor:
        loss = train_step(model, optimizer, images[chosen], labels[chosen])
        schedule.step()
        return loss

    @TinyJit
    def count_right(x: Tensor, y: Tensor) -> Tensor:
        return (model(x).argmax(axis=1) == y).sum()

    for epoch in range(1, epochs + 1):
        order = Tensor.randperm(len(labels))
        for i in (bar := trange(steps, desc=f"epoch {epoch}")):
            loss = step(order[i * batch : (i + 1) * batch])
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        parts = zip(test_images.split(500), test_labels.split(500))
        accuracy = sum(int(count_right(x, y)) for x, y in parts) / len(test_labels)
        print(f"test accuracy after epoch {epoch}: {accuracy:.2%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with train-images-idx3-ubyte and the others")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch", type=int, default=128)
    arguments = parser.parse_args()
    if arguments.epochs < 1 or arguments.batch < 1:
        parser.error("--epochs and --batch must be at least 1")
    try:
        train(arguments.folder, arguments.epochs, arguments.batch)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
