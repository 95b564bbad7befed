import io
import itertools
import logging
import os
import sys

import cache_checks
import model_factories
import numpy as np
import pytest
import torch
import transformers

from forerun.cli.main import main

transformers.logging.disable_progress_bar()
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
# Keeps Ray on loopback. It is read at import, which may happen while tests are collected.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


class DeprecationHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        if "deprecat" in record.getMessage().lower():
            self.messages.append(record.getMessage())


@pytest.fixture(autouse=True)
def fail_on_logged_deprecation():
    """transformers logs some deprecations, where pytest's warning filters can't see them."""
    handler = DeprecationHandler()
    transformers.logging.warning_once.cache_clear()  # or only the first test would see one
    logging.getLogger("transformers").addHandler(handler)
    yield
    logging.getLogger("transformers").removeHandler(handler)
    assert not handler.messages


@pytest.fixture(scope="session", autouse=True)
def cache_tracker():
    """Also fills each block with NaN whenever a pool hands it out."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        cache_checks.poison_blocks(monkeypatch)
        yield cache_checks.CacheTracker(monkeypatch)


@pytest.fixture(autouse=True)
def fail_on_leaked_blocks(cache_tracker):
    cache_tracker.begin_test()
    yield
    assert not cache_tracker.end_test(), "a KV cache was not released"


@pytest.fixture(params=["none", "lookup", "perfect", "bad", "merged", "eagle", "exit"])
def drafter(request):
    return request.param


@pytest.fixture
def scripted(drafter, tmp_path):
    """Loads a target that follows a table, once with each kind of drafter."""
    counter = itertools.count()

    def load_scripted_llm(table, tokenizer=None, draft_table=None, config=(), **generation):
        root = tmp_path / str(next(counter))
        table = np.asarray(table)
        model = model_factories.create_scripted_model(table, **dict(config))
        target = model_factories.save_model(model, root / "target", tokenizer, **generation)
        draft = {"none": None, "lookup": "lookup", "perfect": target, "merged": ["lookup", target]}
        if drafter == "bad":
            wrong_table = np.roll(table, 1, axis=1) if draft_table is None else draft_table
            draft["bad"] = model_factories.save_model(
                model_factories.create_scripted_model(wrong_table), root / "bad"
            )
        if drafter == "eagle":
            draft["eagle"] = model_factories.save_scripted_eagle(root / "eagle", model.config)
        if drafter == "exit":
            head = model.lm_head.weight * model.config.hidden_size**0.5, torch.ones(len(table))
            draft["exit"] = model_factories.save_exit_heads(root / "exit", target, [head])
        return model_factories.load_llm(target, draft[drafter])

    return load_scripted_llm


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Llama in bfloat16, with a byte tokenizer and a chat template."""
    model = model_factories.create_random_model().bfloat16()
    return model_factories.save_model(
        model, tmp_path_factory.mktemp("tiny"), model_factories.create_byte_tokenizer()
    )


@pytest.fixture
def run(tiny, monkeypatch, capsys):
    def run_command(*arguments, stdin=b""):
        model = [] if "--model" in arguments else ["--model", str(tiny)]
        monkeypatch.setattr(sys, "argv", ["forerun", *map(str, arguments), *model])
        raw_stdin = io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(raw_stdin)))
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run_command
