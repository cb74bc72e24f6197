"""Optimizers that keep one running sum of gradients: LARS, and its special cases SGD and Muon."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tinycore.nn.optim.optimizer import Optimizer, Write, check_not_negative
from tinycore.symbolic.sizes import capacity
from tinycore.tensor.tensor import Tensor


def length(x: Tensor) -> Tensor:
    return (x * x).sum().sqrt()


class LARS(Optimizer):
    """Momentum, with each tensor's step scaled by its trust ratio (arXiv:1708.03888).

    `tcoef=0` turns the ratio off. With `classic`, the learning rate applies before the momentum
    and not after. `pre_wd` adds the weight decay to the gradient; otherwise it is decoupled.
    `ns_steps` Newton-Schulz iterations make each step orthogonal.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 0.001,
        momentum: float = 0.9,
        weight_decay: float = 1e-4,
        ns_steps: int = 0,
        ns_coefficients: tuple[float, ...] | None = None,
        nesterov: bool = False,
        classic: bool = True,
        pre_wd: bool = True,
        tcoef: float = 0.001,
        device: str | None = None,
        fused: bool = False,
    ) -> None:
        check_not_negative(momentum=momentum, weight_decay=weight_decay, ns_steps=ns_steps)
        if ns_steps and not ns_coefficients:
            raise ValueError(f"{ns_steps} Newton-Schulz steps need ns_coefficients")
        super().__init__(params, lr, device, fused)
        self.momentum, self.wd, self.tcoef = momentum, weight_decay, tcoef
        self.ns_steps, self.ns_coefficients = ns_steps, ns_coefficients
        self.nesterov, self.classic, self.pre_wd = nesterov, classic, pre_wd
        self.b = self._zeros() if momentum else []

    def _orthogonal(self, step: Tensor) -> Tensor:
        rows, columns = capacity(step.shape[:1]), capacity(step.shape[1:])
        matrix = step.reshape(rows, columns).newton_schulz(
            self.ns_steps, self.ns_coefficients or ()
        )
        # A tall matrix gets the root mean square that a wide one of its columns would have.
        return matrix.reshape(step.shape) * math.sqrt(max(1, rows / max(columns, 1)))

    def _update(self, i: int, weight: Tensor, grad: Tensor, lr: Tensor, write: Write) -> Tensor:
        rate = lr
        if self.tcoef:
            of_weight, of_grad = length(weight), length(grad)
            trust = self.tcoef * of_weight / (of_grad + self.wd * of_weight)
            rate = lr * ((of_weight > 0) & (of_grad > 0)).where(trust, 1)
        step = grad + self.wd * weight if self.wd and self.pre_wd else grad
        if self.classic:
            step = step * rate
        if self.momentum:
            velocity = write(self.b[i], self.momentum * self.b[i] + step)
            step = step + self.momentum * velocity if self.nesterov else velocity
        if self.ns_steps:
            step = self._orthogonal(step)
        if self.wd and not self.pre_wd:
            weight = weight * (1 - lr * self.wd)
        return weight - (step if self.classic else step * rate)


def SGD(
    params: Iterable[Tensor],
    lr: float = 0.001,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    classic: bool = False,
    device: str | None = None,
    fused: bool = False,
) -> LARS:
    """Stochastic gradient descent. With `classic`, `lr` applies before the momentum."""
    return LARS(
        params, lr, momentum, weight_decay, 0, None, nesterov, classic, True, 0.0, device, fused
    )


def Muon(
    params: Iterable[Tensor],
    lr: float = 0.001,
    momentum: float = 0.95,
    weight_decay: float = 0.1,
    ns_steps: int = 5,
    ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315),
    nesterov: bool = True,
    device: str | None = None,
    fused: bool = False,
) -> LARS:
    """Momentum whose steps are made orthogonal, each as a matrix of its first axis by the rest."""
    shape = (ns_steps, ns_coefficients, nesterov)
    return LARS(params, lr, momentum, weight_decay, *shape, False, False, 0.0, device, fused)
