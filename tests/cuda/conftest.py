import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def configure_interpreter():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        yield
        return
    import triton_interpreter

    with pytest.MonkeyPatch.context() as monkeypatch:
        triton_interpreter.emulate_arithmetic(monkeypatch)
        restore_language = triton_interpreter.remove_overheads(monkeypatch)
        yield
        restore_language()
