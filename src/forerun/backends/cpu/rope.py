"""The tables of RoPE angles that the attention kernels read."""

import numpy as np

from forerun.backends.base import Rope
from forerun.backends.cpu.memory import allocate_aligned, get_address


class RopeTables:
    """`addresses` points at the ordinary table, and at LongRoPE's table for long sequences.

    A table is float32 [positions, rotary_dim + 1]: the cosines, the sines, and the queries' scale.
    """

    def __init__(self, rope: Rope) -> None:
        self._rope = rope
        self._frequencies = list(filter(None, (rope.frequencies, rope.long_frequencies)))
        self._tables = [np.empty((0, rope.rotary_dim + 1), np.float32) for _ in self._frequencies]
        self.addresses = allocate_aligned(2, np.int64)

    def grow(self, position_count: int) -> None:
        for index, table in enumerate(self._tables):
            positions = np.arange(len(table), position_count)
            entries = self._compute_entries(positions, self._frequencies[index])
            self._tables[index] = np.concatenate([table, entries], dtype=np.float32)
        self.addresses[:] = get_address(self._tables[0]), get_address(self._tables[-1])

    def _compute_entries(self, positions: np.ndarray, frequencies: tuple[float, ...]) -> np.ndarray:
        # The angles are float32, as in transformers. Their float64 sines round to the same float32
        # whichever vector lane computes them, so an entry is independent of how the table grew.
        angles = np.outer(positions.astype(np.float32), np.array(frequencies, np.float32))
        rotations = [function(angles, dtype=np.float64) for function in (np.cos, np.sin)]
        query_scales = np.ones(len(positions))
        if scaling := self._rope.query_scaling:
            query_scales += scaling.beta * np.log1p(positions // scaling.period)
        return np.column_stack([np.hstack(rotations) * self._rope.amplitude, query_scales])
