"""An LLM stays usable after a KeyboardInterrupt at any line of the engine."""

import sys
from concurrent.futures import ThreadPoolExecutor

import model_factories
import pytest

PROMPT = [1, 2, 3, 1, 2]


def run_with_interrupt(function, file_names, line_index):
    """Raise KeyboardInterrupt at the `line_index`th line executed in `file_names`.

    Returns the exception, whose traceback keeps the interrupted frames alive as a REPL does, or
    None if `function` executed fewer lines.
    """
    visited = set()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(file_names):
            return None
        if event == "line":
            visited.add((frame.f_code, frame.f_lasti))
            if len(visited) > line_index:
                raise KeyboardInterrupt
        return trace

    previous_trace = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.settrace(previous_trace)
    return None


@pytest.mark.parametrize(
    "file_names",
    [
        ("engine/synchronized.py", "contextlib.py", "threading.py"),
        ("scheduler.py", "engine/engine.py"),
    ],
)
def test_llm_is_usable_after_an_interrupt_at_any_line(tiny, file_names):
    llm = model_factories.load_llm(tiny, "lookup")
    expected = llm.generate(PROMPT, max_tokens=3).tokens

    def generate_tokens():
        return llm.generate(PROMPT, max_tokens=3).tokens

    def call_llm():
        llm.generate_batch([PROMPT, [7]], max_tokens=2)
        llm.forget(clear_learned_state=False)

    line_index = 0
    with ThreadPoolExecutor(1) as executor:
        while interrupt := run_with_interrupt(call_llm, file_names, line_index):
            if line_index % 2:
                assert executor.submit(generate_tokens).result(timeout=30) == expected
            assert generate_tokens() == expected, interrupt
            line_index += 1
    assert line_index > 20


def test_threads_never_step_the_engine_concurrently(tiny):
    llm = model_factories.load_llm(tiny)
    expected = [llm.generate([index], max_tokens=30).tokens for index in range(8)]
    step_engine = llm.engine.step
    active_steps = []

    def step_exclusively():
        active_steps.append(None)
        progressed = step_engine()
        assert len(active_steps) == 1
        active_steps.pop()
        return progressed

    llm.engine.step = step_exclusively
    with ThreadPoolExecutor(8) as executor:
        results = executor.map(lambda index: llm.generate([index], max_tokens=30), range(8))
        assert [result.tokens for result in results] == expected
