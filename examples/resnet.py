"""Says what is in a photo, with ResNet-18 and the ImageNet weights of timm.

python examples/resnet.py photo.jpg
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from tinycore import Tensor, nn

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"
CLASS_NAMES = "microsoft/resnet-50", "config.json"  # timm's repository does not list them


class Block:
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm(outputs), nn.BatchNorm(outputs)
        self.downsample: list[nn.Conv2d | nn.BatchNorm] = []
        if stride > 1:
            self.downsample += [nn.Conv2d(inputs, outputs, 1, stride, bias=False)]
            self.downsample += [nn.BatchNorm(outputs)]

    def __call__(self, x: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (x.sequential(self.downsample) + change).relu()


class ResNet18:
    def __init__(self) -> None:
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, padding=3, bias=False), nn.BatchNorm(64)
        self.layer1 = [Block(64, 64), Block(64, 64)]
        self.layer2 = [Block(64, 128, stride=2), Block(128, 128)]
        self.layer3 = [Block(128, 256, stride=2), Block(256, 256)]
        self.layer4 = [Block(256, 512, stride=2), Block(512, 512)]
        self.fc = nn.Linear(512, 1000)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu().max_pool2d((3, 3), stride=2, padding=1)
        x = x.sequential(self.layer1 + self.layer2 + self.layer3 + self.layer4)
        return self.fc(x.mean((2, 3)))


def read_photo(path: Path) -> Tensor:
    """The upright photo's centre, as the normalized batch of one that the weights expect."""
    with Image.open(path) as file:
        photo = ImageOps.exif_transpose(file).convert("RGB")
    square = ImageOps.fit(photo, (236, 236), Image.Resampling.BICUBIC).crop((6, 6, 230, 230))
    pixels = Tensor(np.asarray(square)) / 255
    pixels = (pixels - Tensor([0.485, 0.456, 0.406])) / Tensor([0.229, 0.224, 0.225])
    return pixels.permute(2, 0, 1).unsqueeze(0)


def classify(path: Path) -> list[tuple[str, float]]:
    """The five likeliest classes, with their probabilities."""
    photo, model = read_photo(path), ResNet18()
    nn.state.load_state_dict(model, nn.state.safe_load(hf_hub_download(*WEIGHTS)))
    names = json.loads(Path(hf_hub_download(*CLASS_NAMES)).read_bytes())["id2label"]
    chances, classes = model(photo)[0].softmax().realize().topk(5)
    return [(names[str(i)], chance) for i, chance in zip(classes.tolist(), chances.tolist())]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    try:
        for name, chance in classify(parser.parse_args().photo):
            print(f"{chance:6.1%}  {name}")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
