"""onnxruntime's own quantised operators, which its quantiser emits, as standard QDQ nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

_PLAIN = ("Add", "Mul", "Sigmoid", "LeakyRelu", "GlobalAveragePool", "AveragePool")


class Step(NamedTuple):
    kind: str
    inputs: Sequence[str]
    output: str
    attributes: dict[str, Any]


def as_standard(
    kind: str, inputs: Sequence[str], output: str, attributes: dict[str, Any]
) -> list[Step]:
    """The nodes that mean the same, or none. An operand is its codes, scale and zero point."""
    name, names = kind.removeprefix("com.microsoft."), [*inputs, *[""] * 9]
    plain, steps = name.removeprefix("QLinear"), []
    attributes = dict(attributes)
    if name == kind or attributes.pop("channels_last", 0):
        return []

    def dequantized(parts: Sequence[str], axis: int = 1) -> str:
        steps.append(Step("DequantizeLinear", parts, f"{output} part {len(steps)}", {"axis": axis}))
        return steps[-1].output

    if name == "QGemm":
        plain, result = "Gemm", names[7:9]
        operands = [
            dequantized(names[:3]),
            dequantized(names[3:6], 1 - attributes.get("transB", 0)),
        ]
        if names[6]:
            steps.append(Step("Mul", [names[1], names[4]], f"{output} unit", {}))
            operands.append(dequantized([names[6], steps[-1].output], -1))
            attributes["beta"] = attributes.get("alpha", 1.0)
    elif name == "QLinearConcat":
        result, operands = (
            names[:2],
            [dequantized(names[at : at + 3]) for at in range(2, len(inputs), 3)],
        )
    elif plain != name and plain in _PLAIN:
        end = 6 if plain in ("Add", "Mul") else 3
        result, operands = (
            names[end : end + 2],
            [dequantized(names[at : at + 3]) for at in range(0, end, 3)],
        )
    else:
        return []
    if not result[0]:
        return [*steps, Step(plain, operands, output, attributes)]
    exact = f"{output} before rounding"
    return [
        *steps,
        Step(plain, operands, exact, attributes),
        Step("QuantizeLinear", [exact, *result], output, {}),
    ]
