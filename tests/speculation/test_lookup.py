from model_factories import create_scripted_model, create_successor_table, load_llm, save_model


def load_cycle_llm(directory):
    table = create_successor_table(40, {token: (token + 1) % 40 for token in range(40)})
    return load_llm(save_model(create_scripted_model(table), directory), "lookup")


def test_prompt_ngrams_are_drafted(tmp_path):
    result = load_cycle_llm(tmp_path).generate([*range(30), 0, 1, 2], max_tokens=25)
    assert result.tokens == list(range(3, 28))
    assert result.stats.passes <= 3


def test_target_predictions_are_recycled_until_forget_is_called(tmp_path):
    llm = load_cycle_llm(tmp_path)
    first_stats = llm.generate([0], max_tokens=30).stats
    second_stats = llm.generate([1], max_tokens=30).stats
    llm.forget()
    assert first_stats.accepted == llm.generate([0], max_tokens=30).stats.accepted == 0
    assert second_stats.accepted > 15


def test_predictions_at_rejected_draft_tokens_are_recycled(tmp_path):
    llm = load_cycle_llm(tmp_path)
    # Lookup drafts 20 after 1. The target rejects it, but the same pass predicts its successor.
    assert llm.generate([0, 1, 20, 0], max_tokens=4).tokens == [1, 2, 3, 4]
    sources = [chunk.source for chunk in llm.stream([19], max_tokens=3)]
    assert sources == ["target", "lookup", "target"]
