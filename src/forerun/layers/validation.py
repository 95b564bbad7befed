"""Checks that the layers' configs share. Native kernels do no bounds checks of their own."""

from forerun.errors import ModelError


def check_positive_sizes(*sizes: int | None) -> None:
    """None stands for an optional size that is not set."""
    if any(size is not None and size < 1 for size in sizes):
        raise ModelError("every size must be positive")
