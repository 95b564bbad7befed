"""Sampling and tree drafting on the device that holds the logits, without importing its library."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from forerun.backends.base import DeviceRows, Logits
from forerun.backends.logits import DeviceLogits, LogitsSummary, Tensor


class SamplingSettings(Protocol):
    """The settings that a device applies."""

    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def min_p(self) -> float: ...
    @property
    def min_tokens(self) -> int: ...
    @property
    def logit_bias(self) -> Mapping[int, float]: ...
    @property
    def repetition_penalty(self) -> float: ...
    @property
    def presence_penalty(self) -> float: ...
    @property
    def frequency_penalty(self) -> float: ...
    @property
    def logprobs(self) -> int | None: ...


class SamplingInput(NamedTuple):
    """A sampler's state at a tree's root, and that tree."""

    settings: SamplingSettings
    seed: int
    history: np.ndarray
    completion: np.ndarray  # the suffix of `history` after the prompt
    eos_ids: Sequence[int]
    paths: np.ndarray  # [rows, depth]: the draft tokens on each row's path, padded with -1
    device_rows: DeviceRows | None  # device-built rows, which follow those of `paths`


class PendingSummary(Protocol):
    """Launched sampling, whose results are being copied to the host asynchronously."""

    def wait_for_results(self) -> None:
        """Set each part's `summary`. Work that was launched later isn't waited for."""

    def get_sampled_row(self, row_index: int) -> DeviceRows:
        """Return the input of a pass over that row's sample, which is still on the device."""


class NoiseKeys(NamedTuple):
    """The per-tree inputs of the sampler's noise, from which a drafter reproduces it."""

    seeds: np.ndarray
    positions: np.ndarray  # The position of the root's children.
    weights: np.ndarray  # float32 scale of the noise.


class TreeSize(NamedTuple):
    node_count: int  # Draft tokens left after pruning.
    depth: int  # Each level takes one draft pass.
    width: int  # Nodes expanded per pass, and children per node.


class DeviceTree(NamedTuple):
    """One tree's draft tokens, parents before children."""

    rows: DeviceRows
    depth: int
    # [nodes, (token, parent)], where parent 0 is the root and 1 is the first draft token. It is
    # copied to the host asynchronously, and is valid once any later result has been fetched.
    host_nodes: Tensor


# Returns each tree's logits for one level, given its rows and their parents in the previous level.
LevelFunction = Callable[[Sequence[DeviceRows], Tensor], Sequence[Logits]]


class TreeDrafter(Protocol):
    def draft_trees(
        self,
        root_logits: Sequence[Logits],
        compute_level: LevelFunction,
        size: TreeSize,
        noise_keys: NoiseKeys | None,
    ) -> list[DeviceTree]: ...


def launch_summary(
    parts: list[DeviceLogits], top_count: int, sampling_inputs: Sequence[SamplingInput | None]
) -> PendingSummary:
    """Find each row's `top_count` best tokens, and sample the parts that have an input."""
    from forerun.backends.torch.sampling import TorchSummary

    return TorchSummary(parts, top_count, sampling_inputs)


def fetch_summary(logits: Logits, top_count: int) -> LogitsSummary | None:
    """Return the summary of logits that are on a device, or None if they are on the host.

    `top_count` applies only if their pass launched none.
    """
    if not isinstance(logits, DeviceLogits):
        return None
    if logits.summary is None:
        launch_summary([logits], top_count, [None]).wait_for_results()
    return logits.summary


def create_tree_drafter(token_map: np.ndarray | None) -> TreeDrafter:
    """`token_map` holds the token of each logit column, if that is not its index."""
    from forerun.backends.torch.tree_drafter import TorchTreeDrafter

    return TorchTreeDrafter(token_map)
