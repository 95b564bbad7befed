"""One row of the table that test_families.py runs. Each module in `cases` exports `CASES`."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import model_factories

LAYER_TYPES = ["sliding_attention", "full_attention"]


@dataclass(frozen=True, kw_only=True)
class FamilyCase:
    # Config overrides by name. The first variant takes every test, so it should have a non-default
    # value for each key that changes the arithmetic. The others are compared with transformers.
    variants: dict[str, dict]
    # Overrides that every variant needs, over those of `create_random_model`.
    sizes: dict = field(default_factory=dict)
    # The native ops of `forward` and of `write_cache`, for each layer of the first variant.
    op_counts: list[tuple[int, int]] = field(default_factory=lambda: [(10, 3)] * 2)
    # Edits the random transformers model in place, for example to randomize its buffers.
    initialize: Callable = lambda model: None
    # Multiplies the bounds on rounding error, for a model that amplifies it.
    error_scale: float = 1.0

    def create_model(self, family, variant=None):
        overrides = self.variants[variant or next(iter(self.variants))]
        model = model_factories.create_random_model(family, **self.sizes | overrides)
        model.set_attn_implementation("eager")  # SDPA ignores attention softcaps.
        self.initialize(model)
        return model


def build_rope_parameters(rope_type="default", **settings):
    return {"rope_type": rope_type, "rope_theta": 5000.0, **settings}


def collect_cases():
    """Return every `FamilyCase`, by `model_type`."""
    modules = pkgutil.iter_modules([Path(__file__).parent / "cases"], "models.cases.")
    return {
        family: case
        for module in modules
        for family, case in importlib.import_module(module.name).CASES.items()
    }
