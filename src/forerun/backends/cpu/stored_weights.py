"""Rearranges a checkpoint's quantized matrices into panels, a batch of rows at a time."""

from collections.abc import Sequence

import numpy as np

from forerun.backends.cpu.formats.base import QUANTIZATION_GROUP_SIZE
from forerun.backends.cpu.formats.stored_layout import StoredLayout
from forerun.backends.cpu.isa import Isa
from forerun.backends.quantization import WEIGHTS_PER_BATCH, QuantizedTensor


def write_panels(
    parts: Sequence[QuantizedTensor],
    row_indices: np.ndarray,
    isa: Isa,
    streams: Sequence[np.ndarray],
) -> None:
    """Write the groups of successive panels to each of the byte arrays `streams` in turn.

    `parts` have one format. `row_indices` gives each column's row in their concatenation, or -1
    for a column of zeros. The count of panels is a multiple of the count of streams.
    """
    layout = StoredLayout(parts[0].format)
    panel_width = isa.panel_width
    group_count = -(-parts[0].column_count // QUANTIZATION_GROUP_SIZE)
    group_bytes = layout.column_bytes * panel_width
    batch_size = (WEIGHTS_PER_BATCH // parts[0].column_count // 64 + 1) * 64
    stream_offset = 0
    for start in range(0, len(row_indices), batch_size):
        indices = row_indices[start : start + batch_size]
        panels = np.empty((len(indices) // panel_width, group_count, group_bytes), np.uint8)
        plane_offset = 0
        for planes in _gather_planes(layout, parts, indices, isa):
            byte_count = planes[0, 0].nbytes * panel_width
            target = panels[..., plane_offset : plane_offset + byte_count].view(planes.dtype)
            by_panel = planes.reshape(len(panels), panel_width, group_count, -1)
            target.reshape(len(panels), group_count, -1, panel_width, copy=False)[:] = (
                by_panel.transpose(0, 2, 3, 1)
            )
            plane_offset += byte_count
        groups = panels.reshape(-1, len(streams), group_bytes)
        stream_end = stream_offset + len(groups) * group_bytes
        for index, stream in enumerate(streams):
            stream[stream_offset:stream_end].reshape(-1, group_bytes)[:] = groups[:, index]
        stream_offset = stream_end


def _gather_planes(
    layout: StoredLayout, parts: Sequence[QuantizedTensor], row_indices: np.ndarray, isa: Isa
) -> list[np.ndarray]:
    """`layout.create_planes` for the given rows, at least one of which exists."""
    gathered: list[np.ndarray] = []
    first_row = 0
    for part in parts:
        is_in_part = (first_row <= row_indices) & (row_indices < first_row + len(part))
        if is_in_part.any():
            planes = layout.create_planes(part[row_indices[is_in_part] - first_row].decode(), isa)
            if is_in_part.all():
                return planes
            gathered = gathered or [
                np.zeros((len(row_indices), *array.shape[1:]), array.dtype) for array in planes
            ]
            for target, array in zip(gathered, planes, strict=True):
                target[is_in_part] = array
        first_row += len(part)
    return gathered
