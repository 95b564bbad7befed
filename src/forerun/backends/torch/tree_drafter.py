"""Runs a drafter's levels for `build_device_trees`, with the sampler's noise."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from forerun.backends.base import DeviceRows, Logits
from forerun.backends.device_decoding import DeviceTree, LevelFunction, NoiseKeys, TreeSize
from forerun.backends.logits import DeviceLogits
from forerun.backends.torch.backend import copy_to_device
from forerun.backends.torch.logits import concatenate_logits
from forerun.backends.torch.trees import build_device_trees


class TorchTreeDrafter:
    def __init__(self, token_map: np.ndarray | None) -> None:
        self._token_map = token_map
        self._device_token_map: torch.Tensor | None = None

    def draft_trees(
        self,
        root_logits: Sequence[Logits],
        compute_level: LevelFunction,
        size: TreeSize,
        noise_keys: NoiseKeys | None,
    ) -> list[DeviceTree]:
        def run_level(rows: Sequence[DeviceRows], parents: torch.Tensor) -> DeviceLogits:
            return _concatenate_parts(compute_level(rows, parents))

        logits = _concatenate_parts(root_logits)
        device = logits.tensor.device
        if self._device_token_map is None:
            token_map = self._token_map
            if token_map is None:
                token_map = np.arange(logits.tensor.shape[1])
            self._device_token_map = copy_to_device(token_map.astype(np.int64), device)
        noise = None
        if noise_keys:
            seeds = copy_to_device(noise_keys.seeds.repeat(size.depth), device)
            level_positions = np.add.outer(noise_keys.positions, np.arange(size.depth))
            positions = copy_to_device(level_positions.ravel(), device)
            noise = logits.compute_noise(seeds, positions, self._device_token_map)
            noise = noise.view(len(root_logits), size.depth, -1)
            noise *= copy_to_device(noise_keys.weights, device)[:, None, None]
        return build_device_trees(logits, run_level, self._device_token_map, noise, size)


def _concatenate_parts(parts: Sequence[Logits]) -> DeviceLogits:
    return concatenate_logits(cast(list[DeviceLogits], parts))
