"""Learning-rate schedules. Their state is in tensors, so `step` can be jitted."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from tinycore.ir.dtype import dtypes
from tinycore.nn.optim.optimizer import Optimizer, check_not_negative, state_tensor
from tinycore.tensor.tensor import Tensor

_made = itertools.count()


def _check_positive(**settings: float) -> None:
    for name, value in settings.items():
        if not value > 0:
            raise ValueError(f"{name} must be above 0, not {value}")


def _power(base: float, exponent: Tensor) -> Tensor:
    # The logarithm is taken in float64: rounding a base like 0.99999 would grow with each step.
    return (exponent * math.log(base)).exp() if base else (exponent == 0).cast(exponent.dtype)


def _cosine(progress: Tensor) -> Tensor:
    """From 1 at 0 to 0 at 1."""
    return (progress * (math.pi / 2)).cos().square()


class LRScheduler:
    """The base of schedules that depend on the number of steps. A subclass defines `rate`.

    Making one sets the learning rate of step 0, from the one that the optimizer has then.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self._order = optimizer, next(_made)
        self.base_lrs = [state_tensor(member.lr) for member in optimizer.members]
        self.count = state_tensor(Tensor(0, optimizer.device, dtypes.int32))
        self._apply()

    def rate(self, base: Tensor, count: Tensor) -> Tensor:
        """The learning rate after `count` steps. Both are float tensors."""
        raise NotImplementedError(f"{type(self).__name__} must define rate(base, count)")

    def _apply(self) -> None:
        for member, base in zip(self.optimizer.members, self.base_lrs):
            member.lr = self.rate(base, self.count.cast(base.dtype).to(base.device))

    def step(self) -> None:
        """Move on to the next learning rate. Call it after the optimizer's step."""
        self.count.assign(self.count + 1).realize()
        self._apply()


class StepLR(LRScheduler):
    """Multiplies by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        _check_positive(step_size=step_size)
        check_not_negative(gamma=gamma)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer)

    def rate(self, base: Tensor, count: Tensor) -> Tensor:
        periods = count.cast(dtypes.int32) // self.step_size
        return base * _power(self.gamma, periods.cast(base.dtype))


class ExponentialLR(StepLR):
    """Multiplies by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, 1, gamma)


class MultiStepLR(LRScheduler):
    """Multiplies by `gamma` at each of the steps in `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        check_not_negative(gamma=gamma)
        self.milestones, self.gamma = list(milestones), gamma
        super().__init__(optimizer)

    def rate(self, base: Tensor, count: Tensor) -> Tensor:
        for milestone in self.milestones:
            base = (count >= milestone).where(base * self.gamma, base)
        return base


class CosineAnnealingLR(LRScheduler):
    """Follows half a cosine down to `eta_min` in `T_max` steps, and then back up."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        _check_positive(T_max=T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer)

    def rate(self, base: Tensor, count: Tensor) -> Tensor:
        return self.eta_min + (base - self.eta_min) * _cosine(count / self.T_max)


class LinearLR(LRScheduler):
    """A warm-up: the factor goes from `start_factor` to `end_factor` in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        _check_positive(total_iters=total_iters)
        check_not_negative(start_factor=start_factor, end_factor=end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer)

    def rate(self, base: Tensor, count: Tensor) -> Tensor:
        progress = (count / self.total_iters).minimum(1)
        return base * (self.start_factor * (1 - progress) + self.end_factor * progress)


class OneCycleLR(LRScheduler):
    """Rises from `max_lr / div_factor` to `max_lr`, and falls to `final_div_factor` times less
    than it began with. It stays there after `total_steps`, and leaves the momentum alone.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float,
        total_steps: int,
        *,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        _check_positive(max_lr=max_lr, total_steps=total_steps)
        _check_positive(div_factor=div_factor, final_div_factor=final_div_factor)
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}")
        self.max_lr, self.total_steps, self.anneal_strategy = max_lr, total_steps, anneal_strategy
        self.first_lr = max_lr / div_factor
        self.last_lr = self.first_lr / final_div_factor
        self.peak = pct_start * total_steps - 1
        super().__init__(optimizer)

    def _between(self, first: float, last: float, elapsed: Tensor, span: float) -> Tensor:
        progress = (elapsed / span).minimum(1) if span > 0 else elapsed * 0 + 1
        left = _cosine(progress) if self.anneal_strategy == "cos" else 1 - progress
        return last + (first - last) * left

    def rate(self, base: Tensor, count: Tensor) -> Tensor:
        rising = self._between(self.first_lr, self.max_lr, count, self.peak)
        span = self.total_steps - 1 - self.peak
        falling = self._between(self.max_lr, self.last_lr, count - self.peak, span)
        return (count <= self.peak).where(rising, falling)


class SequentialLR(LRScheduler):
    """Each of `schedulers` in turn, from its own step 0. The next begins at each milestone."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        if len(milestones) != len(schedulers) - 1 or list(milestones) != sorted(milestones):
            raise ValueError(
                f"{len(schedulers)} schedules need {len(schedulers) - 1} milestones in ascending "
                f"order, not {list(milestones)}"
            )
        if any(not isinstance(x, LRScheduler) or x.optimizer is not optimizer for x in schedulers):
            raise ValueError("each schedule must be an LRScheduler of this same optimizer")
        self._rates, self.milestones = [x.rate for x in schedulers], list(milestones)
        # Each schedule set the learning rate as it was made, so only the first saw the user's.
        for member, base in zip(
            optimizer.members, min(schedulers, key=lambda x: x._order).base_lrs
        ):
            member.lr = base
        super().__init__(optimizer)

    def rate(self, base: Tensor, count: Tensor) -> Tensor:
        lr = self._rates[0](base, count)
        for start, rate in zip(self.milestones, self._rates[1:]):
            lr = (count >= start).where(rate(base, count - start), lr)
        return lr


class ReduceLROnPlateau:
    """Multiplies by `factor` once a metric has not improved for more than `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float = 0.0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise ValueError(
                "mode must be 'min' or 'max', and threshold_mode 'rel' or 'abs', "
                f"not {mode!r} and {threshold_mode!r}"
            )
        if not 0 <= factor < 1:
            raise ValueError(f"factor must be at least 0 and below 1, not {factor}")
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.min_lr, self.eps = cooldown, min_lr, eps
        worst, like = math.inf if mode == "min" else -math.inf, optimizer.members[0].lr
        self.best = state_tensor(Tensor(worst, like.device, like.dtype))
        self.bad_steps = state_tensor(Tensor(0, like.device, dtypes.int32))
        self.cooling = state_tensor(Tensor(0, like.device, dtypes.int32))

    def step(self, metric: float | Tensor) -> None:
        """Take the latest value of the metric."""
        best = self.best
        given = metric.detach() if isinstance(metric, Tensor) else [float(metric)]
        value = Tensor(given, best.device, best.dtype).reshape(())
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = best * (1 + margin) if self.threshold_mode == "rel" else best + margin
        is_better = value < bar if self.mode == "min" else value > bar
        bad_steps = (is_better | (self.cooling > 0)).where(0, self.bad_steps + 1)
        is_due = bad_steps > self.patience
        best.assign(is_better.where(value, best))
        self.cooling.assign(is_due.where(self.cooldown, (self.cooling - 1).maximum(0)))
        self.bad_steps.assign(is_due.where(0, bad_steps))
        rates = [member.lr for member in self.optimizer.members]
        for lr in rates:
            lower = (lr * self.factor).maximum(self.min_lr)
            lr.assign((is_due.to(lr.device) & (lr - lower > self.eps)).where(lower, lr))
        del bar, is_better, bad_steps, is_due, lower  # each would keep a copy of the old state
        best.realize(self.cooling, self.bad_steps, *rates)
