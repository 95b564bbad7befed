"""Logits that stay on a device, so that a step fetches a few numbers a row."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np

Tensor = Any  # of the back end's library

# How a device samples one row. Every field has 8 bytes, so a record is also a row of int64s.
SAMPLING_PARAMETERS = np.dtype(
    [
        ("seed", np.int64),
        ("position", np.int64),
        ("top_k", np.int64),
        ("inverse_temperature", np.float64),  # 0 is greedy; negative leaves the row to the host
        ("top_p", np.float64),
        ("min_score", np.float64),  # log(min_p)
    ]
)


class LogitsSummary(NamedTuple):
    """What the host is told of each row of a device's logits."""

    tokens: np.ndarray  # [rows, k]: the most probable, best first
    logprobs: np.ndarray  # [rows, k]
    sampled_tokens: np.ndarray  # the sampled token, or -1
    sampled_logprobs: np.ndarray


class DeviceLogits(ABC):
    """Float32 [rows, tokens]. NumPy fetches them if it is given them."""

    summary: LogitsSummary | None = None

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> Self:
        return type(self)(self.tensor[index])

    def __add__(self, other: Self) -> Self:
        return type(self)(self.tensor + other.tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array: np.ndarray = self.tensor.float().to("cpu", copy=True).numpy()
        return array

    def copy(self) -> Self:
        """Nothing overwrites them."""
        return self

    @abstractmethod
    def select_tokens(
        self,
        top_count: int,
        parameters: Tensor | None = None,
        scores: Tensor | None = None,
        needs_noise: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Tokens and logprobs, [rows, top_count + 1]: a row's best, and then its sample or -1.

        `parameters` has each row's SAMPLING_PARAMETERS, and `needs_noise` says whether any has a
        temperature. Samples are drawn from `scores`, if penalties have changed the logits.
        """

    @staticmethod
    @abstractmethod
    def compute_noise(seeds: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
        """[seeds, tokens]: the keyed noise of sampling/noise.py."""
