import pwd

import pytest

from forerun.storage import get_or_create_cached


@pytest.fixture(autouse=True)
def use_temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))


def test_value_is_created_once_per_key():
    assert get_or_create_cached("kind", "a", lambda: b"1") == b"1"
    assert get_or_create_cached("kind", "a", lambda: b"2") == b"1"
    assert get_or_create_cached("kind", "b", lambda: b"3") == b"3"


@pytest.mark.parametrize(
    "corrupt", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"?"]
)
def test_corrupt_entry_is_recreated(tmp_path, corrupt):
    get_or_create_cached("kind", "key", lambda: b"first")
    (path,) = (tmp_path / "cache/kind").iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    assert get_or_create_cached("kind", "key", lambda: b"second") == b"second"
    assert get_or_create_cached("kind", "key", lambda: b"third") == b"second"


def test_cache_is_disabled_without_home_directory(tmp_path, monkeypatch):
    for name in ("FORERUN_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert get_or_create_cached("kind", "key", lambda: b"value") == b"value"
    assert list(tmp_path.iterdir()) == []


def test_unwritable_cache_directory_is_ignored(tmp_path):
    (tmp_path / "cache").write_text("not a directory")
    assert get_or_create_cached("kind", "key", lambda: b"value") == b"value"
