"""Validation of settings, and the conversion of pydantic's errors."""

import math
import subprocess
import sys
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from pydantic import ValidationError

import forerun
from forerun.errors import InputTypeError, InputValueError
from forerun.sampling.settings import Settings, override_options


@pytest.mark.parametrize(
    ("options", "error_class", "pattern"),
    [
        ({"max_tokens": 0}, InputValueError, "max_tokens must be .* 1, not 0"),
        ({"max_tokens": 3.0}, InputTypeError, "max_tokens must be .*integer, not 3.0"),
        ({"top_k": True}, InputTypeError, "top_k must be .*, not True"),
        ({"top_p": True}, InputTypeError, "top_p must be .*, not True"),
        ({"temperature": math.nan}, InputValueError, "temperature must be .*, not nan"),
        ({"temperature": "1"}, InputTypeError, "temperature must be .*, not '1'"),
        ({"seed": 2**64}, InputValueError, f"seed must be .*, not {2**64}"),
        ({"speculate": 1}, InputTypeError, "speculate must be .*, not 1"),
        ({"acceptance": "x"}, InputValueError, "acceptance must be 'match' or 'ratio', not 'x'"),
        ({"acceptance": 1}, InputTypeError, "acceptance must be .*, not 1"),
        ({"draft_k": 49}, InputValueError, "draft_k must be .*48 or be 'adaptive', not 49"),
        ({"draft_k": "x"}, InputTypeError, "draft_k must be .*'adaptive', not 'x'"),
        ({"early_exit": 0}, InputValueError, "early_exit must be .*, not 0"),
        ({"early_exit": "x"}, InputTypeError, "early_exit must be .*, not 'x'"),
        ({"stop": ["a", ""]}, InputValueError, r"stop\[1\] must have .*, not ''"),
        ({"stop": iter("a")}, InputTypeError, "stop must be .*list, not .*"),
        ({"logit_bias": {"1": 1}}, InputTypeError, "a key of logit_bias must be .*, not '1'"),
        ({"logit_bias": {7: math.inf}}, InputValueError, r"logit_bias\[7\] must be .*, not inf"),
        ({"logit_bias": [(1, 1)]}, InputTypeError, "logit_bias must be given as a dict, not .*"),
        ({"logits_processors": [3]}, InputTypeError, r"logits_processors\[0\] must .*, not 3"),
        ({"tree": "x"}, InputTypeError, "tree must be .*, not 'x'"),
        ({"tree": (0, 1, 1)}, InputValueError, "tree's total must be .*, not 0"),
        ({"tree": [[0]], "draft_k": 2}, InputValueError, "give only one of tree=.* and draft_k=2"),
        ({"json_schema": {}, "regex": ""}, InputValueError, "give only one of json_schema=.*"),
        ({"top_q": None}, InputTypeError, r"unknown setting 'top_q'; did you mean 'top_.'\?"),
    ],
)
def test_error_has_expected_class_and_names_setting_and_value(options, error_class, pattern):
    with pytest.raises(error_class, match=f"^{pattern}$"):
        Settings.from_options(options)


def test_numpy_scalars_and_abstract_containers_are_accepted():
    options = {
        "seed": np.uint64(2**64 - 1),
        "draft_k": np.int32(2),
        "top_p": np.float32(0.5),
        "logit_bias": MappingProxyType({np.int64(3): -math.inf}),
        "stop": ("a", "b"),
    }
    expected = Settings(
        seed=2**64 - 1, draft_k=2, top_p=0.5, logit_bias={3: -math.inf}, stop=["a", "b"]
    )
    assert Settings.from_options(options) == expected
    assert Settings.from_options({"early_exit": np.True_}).early_exit is True


def test_later_layers_override_earlier_ones_except_with_none():
    settings = Settings.from_options({"top_k": 1, "seed": 1}, {"top_k": 0, "seed": None})
    assert settings == Settings(seed=1)


@pytest.mark.parametrize("name", ["stop", "logits_processors", "logit_bias"])
def test_validation_stops_at_first_invalid_item(name):
    items = range(100_000)
    with pytest.raises(ValidationError) as exception_info:
        Settings(**{name: dict.fromkeys(items) if name == "logit_bias" else items})
    assert exception_info.value.error_count() == 1


def test_only_enabled_overrides_remove_excluded_defaults():
    defaults = {"tree": [4, 2, 2], "regex": "a"}
    neutral_overrides = {"acceptance": "match", "json_object": False}
    assert override_options(defaults, neutral_overrides) == defaults | neutral_overrides
    enabled_overrides = {"acceptance": "ratio", "json_schema": {}}
    assert override_options(defaults, enabled_overrides) == enabled_overrides


@pytest.mark.parametrize(
    ("arguments", "expected_text", "expected_modules"),
    [([], "Answer one prompt.", set()), (["generate"], "--top-p", {"pydantic"})],
)
def test_help_imports_no_unneeded_library(arguments, expected_text, expected_modules):
    command = [sys.executable, "-X", "importtime", "-m", "forerun", *arguments, "--help"]
    source_directory = Path(forerun.__file__).parents[1]
    process = subprocess.run(command, cwd=source_directory, text=True, capture_output=True)
    assert expected_text in process.stdout
    assert set(process.stderr.split()) & {"torch", "numpy", "pydantic"} == expected_modules
