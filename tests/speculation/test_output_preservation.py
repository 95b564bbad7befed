"""Seeds, stops, grammars and cancellation, for drafters that the `drafter` fixture can't script."""

import itertools

import head_factories
import model_factories
import pointer_factories
import pytest
from models.cases.gemma4 import CASES as GEMMA4_CASES

PROMPTS = ["abc " * 20, "한"]
SAMPLING = {"temperature": 1.5, "seed": 4, "max_tokens": 16}
# Random drafters are often right about so few letters.
GRAMMAR = {"regex": "[a-c]{12}(yes|no)", **SAMPLING}


class LetterDrafter:
    def propose_continuations(self, token_ids):
        return list(itertools.product(b"ab", repeat=3))


@pytest.fixture(
    scope="module", params=["dflash", "dspark", "pointer", "mtp", "assistant", "text", "custom"]
)
def llm(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    target, draft = directory / "target", directory / "draft"
    if request.param == "mtp":
        head_factories.save_mtp_model(target)
        draft = "mtp"
    elif request.param == "assistant":
        model = GEMMA4_CASES["gemma4_text"].create_model("gemma4_text")
        model_factories.save_model(model, target)
        model_factories.save_model(head_factories.create_assistant(model), draft)
    else:
        model = model_factories.create_random_model(num_hidden_layers=3)
        model_factories.save_model(model, target)
    if request.param in ("dflash", "dspark"):
        layout = "authors" if request.param == "dflash" else "dspark"
        head_factories.save_dflash(draft, head_factories.create_dflash_reference(), layout)
    elif request.param == "pointer":
        pointer_factories.save_pointer_head(draft, model.config)
    elif request.param == "text":
        # The target's own weights under other ids, so that it is usually right.
        model = model_factories.create_random_model(num_hidden_layers=3)
        for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
            weight[:256] = weight[:256].flip(0)
        tokenizer = model_factories.create_byte_tokenizer(range(255, -1, -1))
        model_factories.save_model(model, draft, tokenizer)
    elif request.param == "custom":
        draft = LetterDrafter()
    model_factories.create_byte_tokenizer().save_pretrained(target)
    return model_factories.load_llm(target, [draft, "lookup"])


def generate_and_compare(llm, **options):
    results = llm.generate_batch(PROMPTS, **options)
    for prompt, result in zip(PROMPTS, results, strict=True):
        expected = llm.generate(prompt, speculate=False, **options)
        assert (result.tokens, result.text) == (expected.tokens, expected.text)
        assert result.finish_reason == expected.finish_reason
    return results


@pytest.mark.parametrize("options", [{}, {"draft_k": 3}, {"repetition_penalty": 1.3, "top_p": 0.9}])
def test_a_seed_gives_the_text_of_plain_decoding(llm, options):
    assert all(result.stats.drafted for result in generate_and_compare(llm, **SAMPLING | options))


def test_grammars_and_stops_apply_to_accepted_tokens(llm):
    results = generate_and_compare(llm, **GRAMMAR)
    assert all(result.stats.accepted > 1 for result in results)
    stop = results[0].text[5:8]
    stopped_results = generate_and_compare(llm, stop=stop, **GRAMMAR)
    assert stopped_results[0].text == results[0].text.partition(stop)[0]


def test_ratio_acceptance_keeps_greedy_text(llm):
    generate_and_compare(llm, acceptance="ratio", temperature=1.0, top_k=1, seed=1, max_tokens=8)


def test_cancellation_releases_caches_and_keeps_later_output(llm):
    expected = llm.generate(PROMPTS[0], speculate=False, **SAMPLING).tokens
    chunks = llm.stream(PROMPTS[0], **SAMPLING)
    assert len(list(itertools.islice(chunks, 5))) == 5
    chunks.close()
    assert llm.generate(PROMPTS[0], **SAMPLING).tokens == expected
    model = llm.engine.model
    managers = [model.cache_manager, *(cache.manager for cache in model.drafter_prefix_caches)]
    assert not any(manager.active_caches for manager in managers)
