"""Real ONNX models under TinyJit, against onnxruntime on the same number of threads.

The first run downloads the models and exports four of them from PyTorch, which takes a minute more.
"""

from __future__ import annotations

import argparse
import statistics
import sys

import numpy as np
from onnx_files import MODELS, Model
from report import is_installed, report
from timing import race

from tinycore import Device, Tensor, TinyJit

# One code that rounds the other way moves a quantised model's later layers by whole steps.
TOLERANCES = {False: 1e-4, True: 0.1}


def speed_ratio(name: str, model: Model) -> float:
    import onnxruntime

    from tinycore_onnx import OnnxRunner

    path, inputs = model.path(), model.inputs()
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    settings.intra_op_num_threads = Device.default.compiler.target.parallelism
    session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    runner = TinyJit(OnnxRunner(path))

    def ours() -> np.ndarray:
        (output,) = runner({name: Tensor(x) for name, x in inputs.items()}).values()
        return output.numpy()

    (expected,) = session.run(None, inputs)
    errors = [np.abs(ours() - expected).max() / np.abs(expected).max() for _ in range(3)]
    if not max(errors) < TOLERANCES[model.is_quantised]:
        sys.exit(f"wrong {name}: {max(errors):.1e} of the largest value from onnxruntime's")
    seconds = race(
        {"ours": ours, "theirs": lambda: session.run(None, inputs)}, rounds=7, least_seconds=0.2
    )
    note = f"{1e3 * seconds['ours']:.1f} ms against {1e3 * seconds['theirs']:.1f}"
    report(name, 1 / seconds["ours"], "onnxruntime", 1 / seconds["theirs"], "calls/s", note)
    return seconds["theirs"] / seconds["ours"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"any of {', '.join(MODELS)} (default: all)")
    names = parser.parse_args().models or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {', '.join(unknown)}")
    if not all(map(is_installed, ("tinycore_onnx", "onnxruntime", "transformers"))):
        return
    ratios = {name: speed_ratio(name, MODELS[name]) for name in names}
    for label, quantised in (("float", False), ("quantised", True)):
        if own := [x for name, x in ratios.items() if MODELS[name].is_quantised == quantised]:
            print(f"geometric mean of the {label} models: {statistics.geometric_mean(own):.2f}")


if __name__ == "__main__":
    main()
