import re
import runpy
from pathlib import Path

import model_factories
import numpy as np
import pytest
import torch

from forerun.backends.device_config import DeviceConfig
from forerun.models.base import SequenceInput
from forerun.models.loading import load_model
from forerun.weights.tensors import InMemoryTensors

ROOT = Path(__file__).parent.parent
PAGES_WITH_CODE = [
    path
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in path.read_text() and path.name != "architecture.md"
]


def read_python_blocks(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("name", ["library", "drop_in"])
def test_example_prints_expected_answer(name, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))
    assert "Paris" in capsys.readouterr().out


def test_stepwise_example_masks_disallowed_token(capsys):
    runpy.run_path(str(ROOT / "examples/own_loop.py"))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 24
    assert "' Paris'" not in lines[0] + lines[1]


@pytest.mark.parametrize("page", sorted(PAGES_WITH_CODE), ids=lambda path: path.name)
def test_documentation_code_prints_text(page, capsys):
    """Substitutes the smallest model for every SmolLM2 model."""
    code = read_python_blocks(page)
    code = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", model_factories.SMALL_MODEL_ID, code)
    exec(code, {})
    assert len(capsys.readouterr().out.split()) > 3


def test_worked_example_of_a_family_matches_transformers():
    family = {}
    exec(read_python_blocks(ROOT / "docs/architecture.md"), family)
    reference = model_factories.create_random_model("seed_oss", attention_out_bias=True)
    architecture = family["MODEL_TYPES"]["seed_oss"](reference.config)
    tensors = InMemoryTensors("example", reference.state_dict())
    model = load_model(architecture, tensors, DeviceConfig(device="cpu"))
    token_ids = list(range(20))
    (logits,) = model.compute_logits([SequenceInput(model.create_kv_cache(), token_ids, None, 20)])
    np.testing.assert_allclose(logits, reference(torch.tensor([token_ids])).logits[0], atol=2e-4)
