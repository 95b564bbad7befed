"""Libraries that are imported on first use, since a start from a packed file needs none of them.

A module that annotates with their types needs `from __future__ import annotations`.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyModule("torch")
