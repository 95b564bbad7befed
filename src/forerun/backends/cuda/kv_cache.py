"""A sequence's KV cache on a CUDA device."""

import numpy as np
import torch

from forerun.backends.torch.backend import copy_to_device
from forerun.backends.torch.kv_cache import TorchKVStorage


class CudaKVStorage(TorchKVStorage):
    address = 0  # of the pages' int64 addresses, on the device

    def _build_page_table(self, pages: list[torch.Tensor | None]) -> torch.Tensor:
        addresses = np.array([0 if page is None else page.data_ptr() for page in pages], np.int64)
        page_table = copy_to_device(addresses, self._device)
        self.address = page_table.data_ptr()
        return page_table
