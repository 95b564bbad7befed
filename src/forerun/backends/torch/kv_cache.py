"""A sequence's KV cache on the torch back end."""

import math
from functools import partial
from typing import Any

import torch

from forerun.backends.block_pool import BlockPool
from forerun.backends.paged_storage import PAGE_SIZE, PagedKVStorage
from forerun.backends.state import KVCacheSpec, StateGroup


class TorchKVStorage(PagedKVStorage):
    """A page is [layer, keys and values, KV head, slot, dim]."""

    def __init__(self, group: StateGroup, dtype: torch.dtype, device: torch.device) -> None:
        assert isinstance(group.spec, KVCacheSpec)
        shape = group.layer_count, 2, group.spec.kv_head_count, PAGE_SIZE, group.spec.head_dim
        create_page = partial(_create_page, shape, dtype, device)
        pool = BlockPool(create_page, math.prod(shape) * dtype.itemsize)
        super().__init__(pool, group.spec.window)
        self._device = device

    def write_slots(self, index_in_group: int, first_slot: int, rows: torch.Tensor) -> None:
        """`rows` is [keys and values, KV head, slot, dim]."""
        views = self._list_views(index_in_group, first_slot, first_slot + rows.shape[2])
        parts = rows.split([view.shape[2] for view in views], 2)
        for view, part in zip(views, parts, strict=True):
            view.copy_(part)

    def read_slots(self, index_in_group: int, first_slot: int, end_slot: int) -> torch.Tensor:
        """[keys and values, KV head, slot, dim]"""
        return torch.cat(self._list_views(index_in_group, first_slot, end_slot), 2)

    def _list_views(
        self, index_in_group: int, first_slot: int, end_slot: int
    ) -> list[torch.Tensor]:
        pages = self._page_table[first_slot // PAGE_SIZE : math.ceil(end_slot / PAGE_SIZE)]
        views = [page[index_in_group] for page in pages]
        views[-1] = views[-1][:, :, : (end_slot - 1) % PAGE_SIZE + 1]
        views[0] = views[0][:, :, first_slot % PAGE_SIZE :]
        return views

    def _get_slot_views(self, slot: int) -> list[torch.Tensor]:
        return [self.get_page(slot // PAGE_SIZE).select(3, slot % PAGE_SIZE)]

    def _build_page_table(self, pages: list[torch.Tensor | None]) -> Any:
        return [None if page is None else page.unbind() for page in pages]


# A page outlives the caller's inference mode, outside which an inference tensor is read-only.
@torch.inference_mode(False)
def _create_page(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Uninitialized: attention reads only slots that have been written."""
    return torch.empty(shape, dtype=dtype, device=device)
