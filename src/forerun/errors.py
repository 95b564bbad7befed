"""Exceptions that reject a model, a prompt or settings, which a server must tell from its bugs."""

from collections.abc import Callable
from typing import Any


class InputError(Exception):
    """Its message may be shown to whoever sent the input."""


class InputValueError(InputError, ValueError):
    pass


class InputTypeError(InputError, TypeError):
    pass


class ModelError(ValueError):
    """A model can't be found, read or run. The message is one line and names the cause."""


class UnsupportedModelError(ModelError):
    """A valid model that the native decoder cannot run, though transformers may."""


class NanLogitsError(ValueError):
    """Caused by the model's weights, or by a logits processor."""


def check_value(
    name: str,
    value: Any,
    expected: str,
    expected_type: type,
    is_valid: Callable[[Any], bool] = lambda _: True,
) -> None:
    """Validate a number that is not a field of `Settings`."""
    message = f"{name} must be {expected}, not {value!r:.80}"
    if not isinstance(value, expected_type) or isinstance(value, bool):
        raise InputTypeError(message)
    if not is_valid(value):
        raise InputValueError(message)
