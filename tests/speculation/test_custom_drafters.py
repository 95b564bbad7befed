import threading

import model_factories
import pytest

TABLE = model_factories.create_successor_table(60, {token: (token + 1) % 60 for token in range(60)})


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = model_factories.create_scripted_model(TABLE)
    return model_factories.save_model(model, tmp_path_factory.mktemp("cycle"))


class CountingDrafter:
    """Its second continuation is right. A copy that saw two sequences would raise."""

    def __init__(self):
        self.history = []

    def propose_continuations(self, token_ids):
        assert token_ids[: len(self.history)] == self.history
        self.history = list(token_ids)
        last_token = token_ids.pop()
        return [[last_token], [(last_token + offset) % 60 for offset in range(1, 6)]]


class FaultyDrafter:
    def __init__(self, result):
        self.result = result

    def propose_continuations(self, token_ids):
        return self.result if self.result != "raise" else 1 / 0


@pytest.mark.parametrize("options", [{}, {"tree": (12, 4, 2)}])
@pytest.mark.parametrize("others", [[], ["lookup"]])
def test_each_sequence_drafts_with_its_own_copy(target, caplog, others, options):
    drafter = CountingDrafter()
    llm = model_factories.load_llm(target, [drafter, *others] if others else drafter)
    results = llm.generate_batch([[0], [25]], max_tokens=24, **options)
    assert [result.tokens for result in results] == [list(range(1, 25)), list(range(26, 50))]
    assert [result.stats.passes for result in results] == [4, 4]
    assert [chunk.source for chunk in llm.stream([50], max_tokens=3)][1] == "CountingDrafter"
    assert (drafter.history, caplog.text) == ([], "")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("raise", "ZeroDivisionError"),
        ([[60]], "token id 60 is outside"),
        ([[-1]], "token id -1 is outside"),
        ([1, 2], "list of lists"),
        ([[1.5]], "list of lists"),
        (None, "list of lists"),
    ],
)
def test_a_failing_drafter_is_logged_once_and_dropped(target, caplog, result, message):
    llm = model_factories.load_llm(target, FaultyDrafter(result))
    assert llm.generate([0], max_tokens=9).tokens == list(range(1, 10))
    assert message in caplog.text
    assert caplog.text.count("The drafter FaultyDrafter failed") == 1


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        (object(), "propose_continuations"),
        (CountingDrafter, "not the class"),
        (FaultyDrafter(threading.Lock()), "deepcopy raised"),
    ],
)
def test_an_unusable_drafter_is_refused_at_load(target, draft, message):
    with pytest.raises(TypeError, match=message):
        model_factories.load_llm(target, draft)
