"""Recurrent layers. Each step is realized, so that all steps share their kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tinycore import Tensor
from tinycore_onnx.operators.indexing import reverse_sequence
from tinycore_onnx.operators.registry import operator
from tinycore_onnx.operators.sequences import stacked
from tinycore_onnx.values import shape_of

Activation = Callable[[Tensor], Tensor]

# Each with the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (Tensor.relu, ()),
    "tanh": (Tensor.tanh, ()),
    "sigmoid": (Tensor.sigmoid, ()),
    "softsign": (Tensor.softsign, ()),
    "softplus": (Tensor.softplus, ()),
    "leakyrelu": (Tensor.leaky_relu, (0.01,)),
    "elu": (Tensor.elu, (1.0,)),
    "thresholdedrelu": (lambda x, alpha: (x > alpha).where(x, 0), (1.0,)),
    "hardsigmoid": (Tensor.hardsigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * (beta * x).tanh(), (1.0, 1.0)),
}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["tanh"],
    "GRU": ["sigmoid", "tanh"],
    "LSTM": ["sigmoid", "tanh", "tanh"],
}


def _activation(name: str, parameters: Sequence[Iterator[float]], clip: float | None) -> Activation:
    function, defaults = _ACTIVATIONS[name.lower()]
    given = [next(values, default) for values, default in zip(parameters, defaults)]
    return lambda x: function(x if clip is None else x.clamp(-clip, clip), *given)


def _gru_step(
    x: Tensor, h: Tensor, weight: Tensor, bias: Tensor, acts: Sequence[Activation], reset_last: bool
) -> Tensor:
    size = 2 * shape_of(h)[1]
    update, reset = acts[0](x[:, :size] + h @ weight[:size].T + bias[:size]).chunk(2, 1)
    if reset_last:
        recalled = reset * (h @ weight[size:].T + bias[size:])
    else:
        recalled = (reset * h) @ weight[size:].T + bias[size:]
    return (1 - update) * acts[1](x[:, size:] + recalled) + update * h


def _lstm_step(
    gates: Tensor, cell: Tensor, peepholes: Tensor | None, acts: Sequence[Activation], coupled: bool
) -> list[Tensor]:
    enter, leave, forget, new = gates.chunk(4, 1)

    def gate(x: Tensor, number: int, cell: Tensor) -> Tensor:
        return acts[0](x if peepholes is None else x + peepholes.chunk(3)[number] * cell)

    enter = gate(enter, 0, cell)
    cell = (1 - enter if coupled else gate(forget, 2, cell)) * cell + enter * acts[1](new)
    return [gate(leave, 1, cell) * acts[2](cell), cell]


@operator("RNN", "GRU", "LSTM")
def recur(
    x: Tensor,
    input_weight: Tensor,
    state_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    first_state: Tensor | None = None,
    first_cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
    input_forget: int = 0,
    output_sequence: int = 0,
    node: Any,
) -> tuple[Tensor, ...]:
    x = x.transpose(0, 1) if layout else x
    (steps, batch, _), (directions, width, size) = shape_of(x), shape_of(state_weight)
    blank, usual = (
        Tensor.zeros(directions, batch, size, dtype=x.dtype),
        _DEFAULT_ACTIVATIONS[node.kind],
    )
    given = [first_state, first_cell][: 1 + (node.kind == "LSTM")]
    firsts = [blank if y is None else y.transpose(0, 1) if layout else y for y in given]
    bias = Tensor.zeros(directions, 2 * width, dtype=x.dtype) if bias is None else bias
    parameters = iter(activation_alpha), iter(activation_beta)
    all_acts = [_activation(name, parameters, clip) for name in activations or usual * directions]

    def in_order(y: Tensor, side: int) -> Tensor:
        if direction != "reverse" and not side:
            return y
        return y.flip(0) if lengths is None else reverse_sequence(y, lengths)

    outputs, lasts = [], []
    for side in range(directions):
        acts, states = all_acts[side * len(usual) :], [y[side] for y in firsts]
        weight, own_bias = state_weight[side], bias[side, width:]
        inputs, history = (
            (in_order(x, side) @ input_weight[side].T + bias[side, :width]).realize(),
            [],
        )
        for step in range(steps):
            if node.kind == "GRU":
                new = [
                    _gru_step(
                        inputs[step], states[0], weight, own_bias, acts, bool(linear_before_reset)
                    )
                ]
            elif node.kind == "RNN":
                new = [acts[0](inputs[step] + states[0] @ weight.T + own_bias)]
            else:
                gates = inputs[step] + states[0] @ weight.T + own_bias
                own = None if peepholes is None else peepholes[side]
                new = _lstm_step(gates, states[1], own, acts, bool(input_forget))
            if lengths is not None:
                new = [(step < lengths[:, None]).where(*pair) for pair in zip(new, states)]
            Tensor.realize(*(states := new))
            history.append(states[0])
        y = stacked(history, 0)
        if lengths is not None:
            y = (Tensor.arange(steps)[:, None, None] < lengths[:, None]).where(y, 0)
        outputs.append(in_order(y, side))
        lasts.append(states)
    y, finals = stacked(outputs, 1), [stacked(states, layout) for states in zip(*lasts)]
    return y.permute(2, 0, 1, 3) if layout else y, *finals
