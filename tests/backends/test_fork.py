"""A process forked after a load can use the model."""

import multiprocessing

import model_factories
import numpy as np
import pytest
import torch

from forerun.models.base import SequenceInput

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
TIMEOUT_SECONDS = 120  # Reached only by a deadlock.


@pytest.fixture(autouse=True)
def start_openmp_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.ones(1 << 20).cos()
    yield
    torch.set_num_threads(thread_count)


def run_in_child(function):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(function()))
    child.start()
    sender.close()
    try:
        assert receiver.poll(TIMEOUT_SECONDS), "the child process deadlocked"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_forked_child_can_prefill_a_longer_prompt(backend, tmp_path):
    model_factories.save_model(
        model_factories.create_random_model(max_position_embeddings=4096), tmp_path
    )
    model = model_factories.load_bare_model(tmp_path, backend=backend, threads=2)

    def compute_logits(token_count):
        cache = model.create_kv_cache()
        token_ids = [index % 260 for index in range(token_count)]
        model.prefill(cache, token_ids)
        hidden_states = model.forward([SequenceInput(cache, token_ids[-1:])])
        return model.project_logits_to_host(hidden_states).copy()

    compute_logits(3)
    np.testing.assert_array_equal(run_in_child(lambda: compute_logits(2000)), compute_logits(2000))


def test_forked_child_can_link_new_kernels(tiny, tmp_path):
    model_factories.load_bare_model(tiny)
    reference = model_factories.create_random_model(head_dim=22)
    model_factories.save_model(reference, tmp_path)

    def compute_logits():
        model = model_factories.load_bare_model(tmp_path)
        hidden_states = model.forward([SequenceInput(model.create_kv_cache(), [1, 2, 3])])
        return model.project_logits_to_host(hidden_states)

    expected = reference(torch.tensor([[1, 2, 3]])).logits[0]
    np.testing.assert_allclose(run_in_child(compute_logits), expected, atol=2e-4)
