"""ONNX's standard back-end interface. Its "CPU" stands for tinycore's default device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tinycore_onnx.errors import OnnxError
from tinycore_onnx.runner import OnnxRunner
from tinycore_onnx.values import to_host

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, runner: OnnxRunner) -> None:
        self._runner = runner

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes arrays by name or in order, or the only one. The results have both keys too."""
        names = list(self._runner.inputs)
        if not isinstance(inputs, Mapping):
            inputs = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(inputs) > len(names):
                raise OnnxError(f"{len(inputs)} inputs were given, but the model takes {names}")
            inputs = dict(zip(names, inputs))
        outputs = self._runner(inputs)
        return base.namedtupledict("Outputs", list(outputs))(*map(to_host, outputs.values()))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except OnnxError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:
        if not cls.supports_device(device):
            raise OnnxError(f'the device must be "CPU", not {device!r}; DEV chooses the real one')
        return _Prepared(OnnxRunner(model))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        names = list(filter(None, node.input))
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs))
        ends = (
            [helper.make_empty_tensor_value_info(x) for x in dict.fromkeys(side) if x]
            for side in (names, node.output)
        )
        version = kwargs.get("opset_version", 1 if node.domain else onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], "node", next(ends), next(ends)),
            opset_imports=[helper.make_opsetid(node.domain, version)],
        )
        return cls.prepare(model, device).run(given)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
