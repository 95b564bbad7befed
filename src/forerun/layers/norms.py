"""RMSNorm and LayerNorm. A loaded norm is an argument of `Ops.norm`, or a fused `input_norm`."""

import math
from dataclasses import dataclass

from forerun.backends.base import Norm, Weight
from forerun.errors import ModelError
from forerun.layers.loader import WeightLoader
from forerun.lazy import torch


@dataclass(frozen=True)
class NormConfig:
    size: int
    epsilon: float
    centered: bool = False  # LayerNorm, with a bias, rather than RMSNorm.
    gain_offset: float = 0.0  # Added to the stored weight.
    has_weight: bool = True

    def __post_init__(self) -> None:
        if not 0 <= self.epsilon < math.inf:
            raise ModelError(f"a norm's epsilon must be finite and at least 0, not {self.epsilon}")


def read_norm(loader: WeightLoader, role: str, config: NormConfig) -> Norm:
    if not config.has_weight:
        return Norm(torch.ones(config.size), config.epsilon)
    gain = loader.read_parameter(role, "weight", config.size)
    if config.gain_offset:
        gain = gain.float() + config.gain_offset
    bias = loader.read_parameter(role, "bias", config.size) if config.centered else None
    return Norm(gain, config.epsilon, bias, config.centered)


def load_norm(loader: WeightLoader, role: str, config: NormConfig) -> Weight:
    return loader.backend.load_norm(read_norm(loader, role, config))
