"""Paged KV cache storage in the layout of the native kernels."""

import math
from functools import partial

import numpy as np

from forerun.backends.block_pool import BlockPool
from forerun.backends.cpu.kernels.kv_cache import KVLayout
from forerun.backends.cpu.memory import allocate_aligned, get_address
from forerun.backends.paged_storage import PAGE_SIZE, PagedKVStorage
from forerun.backends.state import KVCacheSpec, StateGroup


class CpuKVStorage(PagedKVStorage):
    address = 0  # of the pages' int64 addresses

    def __init__(self, group: StateGroup, dtype: str) -> None:
        assert isinstance(group.spec, KVCacheSpec)
        self._layout = layout = KVLayout(group.spec.head_dim, dtype)
        element_count = layout.head_page_bytes // layout.element_bytes
        shape = group.layer_count * group.spec.kv_head_count, 2, element_count
        # Python only copies the elements, and NumPy has no bfloat16.
        create_page = partial(allocate_aligned, shape, f"u{layout.element_bytes}", huge=True)
        pool = BlockPool(create_page, math.prod(shape) * layout.element_bytes)
        super().__init__(pool, group.spec.window)

    def _get_slot_views(self, slot: int) -> list[np.ndarray]:
        page = self.get_page(slot // PAGE_SIZE)
        offset = slot % PAGE_SIZE
        stride = self._layout.padded_head_dim
        matrix_size = PAGE_SIZE * stride
        views = [
            page[:, 0, offset:matrix_size:PAGE_SIZE],
            page[:, 1, offset * stride : (offset + 1) * stride],
        ]
        if self._layout.is_quantized:
            views.append(page[:, :, matrix_size:].view(np.uint32)[:, :, offset])
        return views

    def _build_page_table(self, pages: list[np.ndarray | None]) -> np.ndarray:
        addresses = np.array([0 if page is None else get_address(page) for page in pages], np.int64)
        self.address = get_address(addresses)
        return addresses
