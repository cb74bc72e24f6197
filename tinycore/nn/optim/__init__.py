"""Optimizers, learning-rate schedules, gradient clipping and loss scaling."""

from tinycore.nn.optim.adaptive import LAMB, Adam, AdamW
from tinycore.nn.optim.gradients import LossScaler, clip_grad_norm_, clip_grad_value_
from tinycore.nn.optim.momentum import LARS, SGD, Muon
from tinycore.nn.optim.optimizer import Optimizer, OptimizerGroup
from tinycore.nn.optim.schedules import (
    CosineAnnealingLR,
    ExponentialLR,
    LinearLR,
    LRScheduler,
    MultiStepLR,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
    StepLR,
)

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adam",
    "AdamW",
    "CosineAnnealingLR",
    "ExponentialLR",
    "LRScheduler",
    "LinearLR",
    "LossScaler",
    "MultiStepLR",
    "Muon",
    "OneCycleLR",
    "Optimizer",
    "OptimizerGroup",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
    "clip_grad_norm_",
    "clip_grad_value_",
]
