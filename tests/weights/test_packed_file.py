"""The packed file and its cache."""

import cProfile
import multiprocessing
import os
import random
import subprocess
import sys
from pathlib import Path

import model_factories
import numpy as np
import pytest
import safetensors.torch
import torch

import forerun
from forerun import jit
from forerun.backends.device_config import DeviceConfig
from forerun.chat.tokenizer import Tokenizer
from forerun.models import loading, packed
from forerun.models.config import load_config
from forerun.weights import packed_cache, packed_file
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.packed_file import CorruptFileError, SerializedObject, map_packed_file

CHAT = [{"role": "user", "content": "Hi"}]
KEY = bytes(32)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Packs models of any size, in a directory of this test's own."""
    directory = tmp_path / "packed"
    monkeypatch.setattr(packed, "MIN_WEIGHT_COUNT", 0)
    monkeypatch.setattr(packed_cache, "_get_directory", lambda: directory)
    return directory


@pytest.fixture
def model_directory(tmp_path):
    model = model_factories.create_random_model().bfloat16()
    tokenizer = model_factories.create_byte_tokenizer()
    return model_factories.save_model(model, tmp_path / "model", tokenizer)


@pytest.fixture
def load_calls(monkeypatch):
    calls = []
    load_model = loading.load_model

    def record_call(*arguments, **options):
        calls.append(arguments)
        return load_model(*arguments, **options)

    monkeypatch.setattr(loading, "load_model", record_call)
    return calls


def compute_logits(directory, **options):
    return forerun.load(directory, draft=None, device="cpu", **options).logits(CHAT)


@pytest.mark.parametrize("weights", ["auto", "int8", "int4"])
def test_mapped_weights_give_identical_logits(
    cache_directory, model_directory, load_calls, weights
):
    expected = compute_logits(model_directory, weights=weights)
    assert torch.equal(compute_logits(model_directory, weights=weights, threads=3), expected)
    assert len(load_calls) == 1


def test_one_packed_file_serves_each_kv_cache_dtype(cache_directory, model_directory, load_calls):
    quantized = compute_logits(model_directory, kv_cache_dtype="int8")
    assert not torch.equal(compute_logits(model_directory), quantized)
    assert torch.equal(compute_logits(model_directory, kv_cache_dtype="int8"), quantized)
    assert len(load_calls) == 1


def test_a_first_load_shows_progress_only_on_a_terminal(
    cache_directory, model_directory, capsys, monkeypatch
):
    compute_logits(model_directory)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    compute_logits(model_directory, weights="int4")
    output, bars = capsys.readouterr()
    for description in ("Calibrating", "Measuring sensitivity", "Quantizing", "Packing"):
        assert description in bars
    assert not output
    compute_logits(model_directory, weights="int4")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("weights", ["auto", "int4"])
def test_an_edit_of_one_row_is_noticed(cache_directory, model_directory, monkeypatch, weights):
    original = compute_logits(model_directory, weights=weights)
    path = Path(model_directory) / "model.safetensors"
    status = path.stat()
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["model.layers.1.mlp.down_proj.weight"][7] += 1
    path.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size
    edited = compute_logits(model_directory, weights=weights)
    assert len(list(cache_directory.glob("*.packed"))) == 1
    monkeypatch.setenv("FORERUN_CACHE_GB", "0")
    assert torch.equal(edited, compute_logits(model_directory, weights=weights))
    assert not torch.equal(edited, original)


def test_the_key_covers_all_code_that_a_first_load_runs(
    cache_directory, model_directory, monkeypatch
):
    hashed_paths = set()
    scan_source = jit._scan_source
    with monkeypatch.context() as patch:
        patch.setattr(jit, "_scan_source", lambda path: hashed_paths.add(path) or scan_source(path))
        patch.setattr(packed, "hash_sources", jit.hash_sources.__wrapped__)
        packed._describe_software.__wrapped__()
    checkpoint = Checkpoint(model_directory)
    device_config = DeviceConfig("int4", "cpu", "native", 1)
    with cProfile.Profile() as profile:
        tokenizer = Tokenizer.from_checkpoint(checkpoint)
        loading.open_model(checkpoint, load_config(checkpoint), device_config, tokenizer)
    profile.create_stats()
    package_directory = Path(forerun.__file__).parent
    executed_paths = {Path(filename) for filename, _, _ in profile.stats}
    executed_paths &= set(package_directory.rglob("*.py"))
    assert package_directory / "backends/error_feedback.py" in executed_paths
    # A kernel that is already compiled doesn't run its generator.
    for name in ("kernels", "formats"):
        executed_paths.update(package_directory.glob(f"backends/cpu/{name}/[!_]*.py"))
    assert executed_paths <= hashed_paths


def test_a_corrupt_file_is_reported_and_replaced(cache_directory, model_directory, caplog):
    expected = compute_logits(model_directory)
    [path] = cache_directory.glob("*.packed")
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[:-1])
    assert torch.equal(compute_logits(model_directory), expected)
    assert f"Replacing the packed file {path}" in caplog.text
    assert path.stat().st_size == len(content)


def test_no_damaged_file_is_unpickled(tmp_path):
    path = tmp_path / "file"
    arrays = [np.arange(length) for length in (0, 5, 10_000)]
    SerializedObject(arrays).write_file(path, KEY, {"model": "m"})
    for mapped, array in zip(map_packed_file(path, KEY), arrays, strict=True):
        assert np.array_equal(mapped, array)
    content = path.read_bytes()
    rng = random.Random(0)
    offsets = [*range(8), *range(40, 72), *rng.choices(range(72, len(content)), k=100)]
    for index, offset in enumerate(offsets):
        flipped = content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for damaged in (flipped, content[:offset]):
            (tmp_path / str(index)).write_bytes(damaged)
            with pytest.raises(CorruptFileError):
                map_packed_file(tmp_path / str(index), KEY)


@pytest.mark.parametrize("failure", ["read-only", "full", "nearly full"])
def test_an_unwritable_cache_changes_no_logit(
    cache_directory, model_directory, monkeypatch, failure
):
    def write_partially(_, path, *__):
        path.write_bytes(b"FORERUN1")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        if failure == "full":
            patch.setattr(SerializedObject, "write_file", write_partially)
        elif failure == "nearly full":
            patch.setattr(packed_cache, "_MIN_FREE_BYTES", 1 << 60)
        else:  # Permissions don't bind root, but nobody can create a directory below a file.
            patch.setattr(packed_cache, "_get_directory", lambda: Path(__file__) / "packed")
        logits = compute_logits(model_directory)
    assert packed_cache.list_entries() == []
    assert torch.equal(logits, compute_logits(model_directory))


def run_in_children(function, count):
    children = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    return [child.exitcode for child in children]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("is_file_complete", [False, True])
def test_concurrent_loads_after_a_killed_writer_pack_once(
    cache_directory, model_directory, load_calls, monkeypatch, is_file_complete
):
    with monkeypatch.context() as patch:
        patch.setenv("FORERUN_CACHE_GB", "0")
        expected = compute_logits(model_directory).numpy()

    def load_and_die():
        def yield_half_and_die(arrays, _):
            yield from arrays[: len(arrays) // 2]
            os.kill(os.getpid(), 9)

        if is_file_complete:
            monkeypatch.setattr(Path, "replace", lambda *_: os.kill(os.getpid(), 9))
        else:
            monkeypatch.setattr(packed_file, "track_progress", yield_half_and_die)
        compute_logits(model_directory)

    def exit_with_pack_count():
        assert np.array_equal(compute_logits(model_directory), expected)
        os._exit(10 + len(load_calls) - 1)

    assert run_in_children(load_and_die, 1) == [-9]
    assert [entry.path.suffix for entry in packed_cache.list_entries()] == [".partial"]
    assert sorted(run_in_children(exit_with_pack_count, 4)) == [10, 10, 10, 11]
    assert [entry.path.suffix for entry in packed_cache.list_entries()] == [".packed"]


def test_the_least_recently_used_model_is_evicted(cache_directory, model_directory, monkeypatch):
    for weights in ("float32", "auto", "float32"):
        compute_logits(model_directory, weights=weights)
    total_bytes = sum(entry.nbytes for entry in packed_cache.list_entries())
    monkeypatch.setenv("FORERUN_CACHE_GB", str(total_bytes / 1e9))
    compute_logits(model_directory, weights="int8")
    descriptions = [entry.read_description() for entry in packed_cache.list_entries()]
    assert [description["weights"] for description in descriptions] == ["int8", "float32"]


def test_cache_commands_list_and_delete(cache_directory, model_directory, capsys):
    from forerun.cli.main import create_app

    compute_logits(model_directory)
    for command in ("list", "clean"):
        create_app()(["cache", command], standalone_mode=False)
    assert f"{model_directory} (auto, target)" in capsys.readouterr().out
    assert packed_cache.list_entries() == []


def test_a_warm_start_imports_no_torch(cache_directory, model_directory, tmp_path):
    other_tokenizer = model_factories.create_byte_tokenizer(range(255, -1, -1))
    model = model_factories.create_random_model().bfloat16()
    text_draft = model_factories.save_model(model, tmp_path / "other", other_tokenizer)
    drafts = ["lookup", str(model_directory), str(text_draft)]
    options = {"draft": drafts, "weights": "int8", "device": "cpu"}
    settings = {"max_tokens": 12, "temperature": 0.8, "top_p": 0.9, "seed": 1}
    expected = forerun.load(model_directory, **options).generate(CHAT, **settings).tokens
    script = f"""
import pathlib, sys, forerun
from forerun.models.config import load_config
from forerun.weights import packed_cache
packed_cache._get_directory = lambda: pathlib.Path({str(cache_directory)!r})
llm = forerun.load({str(model_directory)!r}, **{options})
print(llm.generate({CHAT}, **{settings}).tokens, "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == f"{expected} False\n"
