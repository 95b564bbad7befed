"""The notice about compiling says that the code is kept only if the cache can store it."""

import logging

import pytest

from forerun.jit import log_compilation_notice


@pytest.mark.parametrize("blocked_path", [None, "cache", "cache/kernels", "cache/numba"])
def test_notice_reports_an_unwritable_cache(tmp_path, monkeypatch, caplog, blocked_path):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    if blocked_path:  # A file in a directory's position stops root too, unlike a file mode.
        (tmp_path / blocked_path).parent.mkdir(exist_ok=True)
        (tmp_path / blocked_path).touch()
    with caplog.at_level(logging.INFO, "forerun"):
        log_compilation_notice.__wrapped__()
    (message,) = caplog.messages
    assert ("the code is kept" in message) == (blocked_path is None)
    assert ("FORERUN_CACHE" in message) == (blocked_path is not None)
