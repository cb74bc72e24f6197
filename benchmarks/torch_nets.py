"""The nets of `examples/` in PyTorch, as functions of a state dict: the peer, and the reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F

from tinycore import nn

State = Mapping[str, torch.Tensor]
Net = Callable[[State, torch.Tensor], torch.Tensor]


def state_of(model: object) -> State:
    """A copy of a tinycore model's tensors, with those that are trained marked."""
    tensors = nn.state.get_state_dict(model).items()
    return {name: torch.tensor(x.numpy(), requires_grad=x.is_param) for name, x in tensors}


def _linear(state: State, name: str, x: torch.Tensor) -> torch.Tensor:
    return F.linear(x, state[f"{name}.weight"], state.get(f"{name}.bias"))


def _layer_norm(state: State, name: str, x: torch.Tensor) -> torch.Tensor:
    return F.layer_norm(x, x.shape[-1:], state[f"{name}.weight"], state[f"{name}.bias"])


def _conv_norm(
    state: State, conv: str, norm: str, x: torch.Tensor, stride: int = 1, training: bool = False
) -> torch.Tensor:
    weight = state[f"{conv}.weight"]
    x = F.conv2d(x, weight, stride=stride, padding=weight.shape[-1] // 2)
    parts = [state[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")]
    return F.batch_norm(x, parts[0], parts[1], parts[2], parts[3], training)


def conv_net(state: State, images: torch.Tensor) -> torch.Tensor:
    x = images[:, None] / 255
    for i in (1, 2):
        x = F.max_pool2d(_conv_norm(state, f"conv{i}", f"norm{i}", x, training=True).relu(), 2)
    return _linear(state, "output", _linear(state, "hidden", x.flatten(1)).relu())


def transformer(state: State, ids: torch.Tensor, heads: int = 4) -> torch.Tensor:
    """With no dropout."""
    x = F.embedding(ids, state["letter.weight"]) + state["place.weight"][: ids.shape[1]]
    for block in (name.removesuffix(".qkv.weight") for name in state if ".qkv." in name):
        mixed = _linear(state, f"{block}.qkv", _layer_norm(state, f"{block}.norm1", x))
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in mixed.chunk(3, -1))
        seen = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + _linear(state, f"{block}.mix", seen.transpose(1, 2).flatten(2))
        wide = _linear(state, f"{block}.up", _layer_norm(state, f"{block}.norm2", x))
        x = x + _linear(state, f"{block}.down", F.gelu(wide, approximate="tanh"))
    return _linear(state, "output", _layer_norm(state, "norm", x))


def resnet18(state: State, x: torch.Tensor) -> torch.Tensor:
    x = F.max_pool2d(_conv_norm(state, "conv1", "bn1", x, stride=2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in state else 1
        y = _conv_norm(state, f"{block}.conv1", f"{block}.bn1", x, stride).relu()
        if stride == 2:
            x = _conv_norm(state, f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = (x + _conv_norm(state, f"{block}.conv2", f"{block}.bn2", y)).relu()
    return _linear(state, "fc", x.mean((2, 3)))


def adamw_step(
    net: Net, state: State, max_norm: float | None = None
) -> Callable[[torch.Tensor, torch.Tensor], float]:
    """A function that trains `state` on one batch and returns the loss."""
    params = [x for x in state.values() if x.requires_grad]
    optimizer = torch.optim.AdamW(params)

    def step(x: torch.Tensor, y: torch.Tensor) -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(net(state, x).flatten(0, -2), y.flatten().long())
        loss.backward()
        if max_norm is not None:
            torch.nn.utils.clip_grad_norm_(params, max_norm)
        optimizer.step()
        return loss.item()

    return step
