"""What only a real GPU can show: bfloat16, graphs that are replayed, and a real lack of memory."""

import random
import statistics
import warnings

import model_factories
import pytest
import torch

import forerun

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("backend", ["torch", "triton"])]
IDS = random.Random(0).choices(range(260), k=300)


def test_bfloat16_logits_are_as_near_as_transformers_own(backend, tmp_path):
    model = model_factories.create_random_model(head_dim=128).bfloat16()
    actual = forerun.load(model_factories.save_model(model, tmp_path), backend=backend).logits(IDS)
    ids = torch.tensor([IDS], device="cuda")
    reference, exact = (
        model.to("cuda", t)(ids).logits[0].cpu() for t in (torch.bfloat16, torch.float32)
    )
    assert (actual - exact).norm() < 1.5 * (reference - exact).norm()


@pytest.mark.parametrize("mode", [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 2}])
def test_every_drafter_gives_plain_decodings_tokens_in_float32(backend, mode, tmp_path):
    model = model_factories.create_random_model(num_hidden_layers=6)
    prompts = [IDS[:length] for length in (1, 20, 300)]
    target = model_factories.save_model(model, tmp_path / "target")
    eagle = model_factories.save_eagle_head(tmp_path / "eagle", model.config)
    expected = [
        r.tokens
        for r in model_factories.load_llm(target).generate_batch(prompts, max_tokens=80, **mode)
    ]
    for draft in (None, "lookup", target, eagle, "layers:2"):
        llm = model_factories.load_llm(target, draft, backend=backend, device="cuda")
        assert [r.tokens for r in llm.generate_batch(prompts, max_tokens=80, **mode)] == expected
        assert (
            llm.generate(prompts[1], max_tokens=80, tree=(32, 5, 8), **mode).tokens == expected[1]
        )


def test_a_step_waits_only_for_its_samples(backend, tmp_path):
    """That wait is on an event, which torch doesn't report."""
    if backend == "torch":
        pytest.skip("the eager path fetches its logits")
    model = model_factories.create_random_model(num_hidden_layers=6)
    target = model_factories.save_model(model, tmp_path / "target")
    eagle = model_factories.save_eagle_head(tmp_path / "eagle", model.config)
    for draft in (None, ["lookup", target], ["lookup", eagle]):
        llm = model_factories.load_llm(target, draft, backend=backend, device="cuda")
        llm.engine.submit(llm.request(IDS[:8], temperature=1, repetition_penalty=1.1))
        waits = []
        for _ in range(9):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                llm.engine.step()
                torch.cuda.set_sync_debug_mode("default")
            waits.append(sum("called a synchronizing" in str(w.message) for w in caught))
        assert statistics.median(waits) == 0


def test_a_model_that_does_not_fit_is_named(backend, tiny):
    torch.cuda.empty_cache()
    big = model_factories.save_model(
        model_factories.create_random_model(vocab_size=500_000), tiny.with_name("big")
    )
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.raises(MemoryError, match="doesn't fit"):
            forerun.load(big, backend=backend)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
