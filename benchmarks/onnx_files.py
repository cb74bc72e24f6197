"""Real ONNX models and inputs for them, from the Hugging Face Hub or exported from PyTorch.

Exported files are kept in the Hub's folder of assets. The slow tests of tinycore_onnx use them too.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import cached_assets_path, hf_hub_download

Inputs = dict[str, np.ndarray]


class Model(NamedTuple):
    path: Callable[[], Path]
    inputs: Callable[[], Inputs]
    is_quantised: bool = False


def _noise(*shape: int, seed: int = 0) -> Inputs:
    return {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)}


def _tokens(batch: int = 4, length: int = 96) -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    mask = np.arange(length) < length - 7 * np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}


def _minilm(file: str) -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"))


def _kept(name: str, write: Callable[[Path], None]) -> Path:
    path = cached_assets_path("tinycore", "onnx") / f"{name}.onnx"
    if not path.exists():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            write(partial := path.with_suffix(".partial"))
        partial.replace(path)
    return path


def _export(model: Any, inputs: Inputs, path: Path) -> None:
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return self.model(x)[0]

    example = (torch.from_numpy(inputs["x"]),)
    names: Any = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(FirstOutput().eval(), example, path, dynamo=False, opset_version=17, **names)


_image = functools.partial(_noise, 1, 3, 224, 224)
_spectrogram = functools.partial(_noise, 1, 80, 3000)


def _classifier(name: str, path: Path) -> None:
    from transformers import AutoModelForImageClassification

    _export(AutoModelForImageClassification.from_pretrained(name), _image(), path)


def _whisper_encoder(path: Path) -> None:
    from transformers import WhisperModel

    _export(WhisperModel.from_pretrained("openai/whisper-tiny").encoder, _spectrogram(), path)


def _quantised_mobilenet(path: Path) -> None:
    """With random weights, whose batch norms and ranges are calibrated on noise.

    It is in QDQ form with uint8 activations, on which onnxruntime is fastest on x86.
    """
    import torch
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
                # With a bias of 0, each layer would amplify the rounding of the one before.
                module.bias.uniform_(0, 2)
        model.train()(torch.from_numpy(_noise(4, 3, 224, 224)["x"]))

    class Samples(CalibrationDataReader):
        samples = iter([_image(seed=seed) for seed in range(3)])

        def get_next(self) -> Inputs | None:
            return next(self.samples, None)

    _export(model, _image(), floats := path.with_suffix(".floats"))
    quantize_static(floats, path, Samples(), per_channel=True, activation_type=QuantType.QUInt8)
    floats.unlink()


def _exported(name: str, write: Callable[..., None], *arguments: str) -> Callable[[], Path]:
    return lambda: _kept(name, functools.partial(write, *arguments))


MODELS = {
    "minilm": Model(lambda: _minilm("model.onnx"), _tokens),
    "resnet50": Model(_exported("resnet50", _classifier, "microsoft/resnet-50"), _image),
    "vit": Model(_exported("vit", _classifier, "google/vit-base-patch16-224"), _image),
    "whisper": Model(_exported("whisper", _whisper_encoder), _spectrogram),
    "minilm-int8": Model(lambda: _minilm("model_quantized.onnx"), _tokens, is_quantised=True),
    "mobilenet-int8": Model(
        _exported("mobilenet-int8", _quantised_mobilenet), _image, is_quantised=True
    ),
}
