"""Loading by Hub id, against a mock Hub on loopback."""

import gc
import hashlib
import json
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import huggingface_hub._tree_cache
import model_factories
import pytest
from gguf_cases import create_case_model
from gguf_files import convert_model, write_file
from huggingface_hub import constants, get_session

import forerun
from forerun.weights import hub
from forerun.weights.checkpoint import Checkpoint

REPO_ID = "maker/model"
COMMIT = "c" * 40
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        path = unquote(urlsplit(self.path).path)
        server.requested_paths.append(path)
        filename = path.partition("/resolve/")[2].partition("/")[2]
        if server.stalled_path and server.stalled_path in path:
            server.stop_event.wait()
        elif REPO_ID not in path:
            self.send_http_response(404, headers={"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(content), "oid": hash_content(content)}
                for name, content in server.files.items()
            ]
            self.send_http_response(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in server.files]
            info = {"id": REPO_ID, "sha": COMMIT, "siblings": siblings}
            self.send_http_response(200, json.dumps(info).encode())
        elif server.is_gated:
            self.send_http_response(401, headers={"X-Error-Code": "GatedRepo"})
        else:
            content = server.files[filename]
            self.send_http_response(
                200, content, {"ETag": hash_content(content), "X-Repo-Commit": COMMIT}
            )

    do_HEAD = do_GET

    def send_http_response(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def hash_content(content):
    return hashlib.sha1(content).hexdigest()


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def mock_hub(tiny, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.files = read_files(tiny)
    server.requested_paths = []
    server.stalled_path = None
    server.is_gated = False
    server.stop_event = threading.Event()
    server.repo_cache = tmp_path / "cache/models--maker--model"
    server.snapshot = server.repo_cache / "snapshots" / COMMIT
    endpoint = f"http://127.0.0.1:{server.server_port}"
    url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.stop_event.set()
    server.shutdown()
    server.server_close()


def stall_requests(mock_hub, monkeypatch, path="/"):
    mock_hub.stalled_path = path
    monkeypatch.setattr(hub, "MAX_REQUEST_TIMEOUT", 0.3)
    monkeypatch.setattr(hub, "OPTIONAL_REQUEST_TIMEOUT", 0.5)


def generate_tokens(source):
    return model_factories.load_llm(source).generate("hi", max_tokens=4).tokens


def get_load_error(source=REPO_ID, draft=None, **options):
    with pytest.raises(forerun.ModelError) as error_info:
        model_factories.load_llm(source, draft, **options)
    assert "\n" not in str(error_info.value)
    return str(error_info.value)


@pytest.mark.parametrize("has_listing", [True, False])
def test_cached_model_sends_no_request(mock_hub, tiny, has_listing, capfd):
    mock_hub.files["eval_results.json"] = b"{}"
    assert generate_tokens(REPO_ID) == generate_tokens(tiny)
    (mock_hub.snapshot / "eval_results.json").unlink()
    if not has_listing:
        remove_listing(mock_hub)
    mock_hub.requested_paths.clear()
    capfd.readouterr()
    assert generate_tokens(REPO_ID) == generate_tokens(tiny)
    gc.collect()  # an open progress bar is drawn when it is collected
    assert mock_hub.requested_paths == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_download_shows_progress_only_on_a_terminal(mock_hub, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    # conftest.py turns the library's bars off.
    tqdm_module = sys.modules["huggingface_hub.utils.tqdm"]
    monkeypatch.setattr(tqdm_module, "are_progress_bars_disabled", lambda _: False)
    capsys.readouterr()
    Checkpoint(REPO_ID).list_shard_paths()
    assert ("model.safetensors" in capsys.readouterr().err) == is_terminal


def remove_listing(mock_hub):
    """Reproduce the cache that transformers' per-file downloads create, with no listing."""
    shutil.rmtree(mock_hub.repo_cache / "trees")
    huggingface_hub._tree_cache._IN_MEMORY_TREE_CACHE.clear()


def test_only_indexed_shards_are_downloaded(mock_hub, tmp_path):
    model_factories.create_random_model().save_pretrained(
        tmp_path / "sharded", max_shard_size="400KB"
    )
    mock_hub.files = read_files(tmp_path / "sharded")
    expected = set(mock_hub.files)
    mock_hub.files |= {"model-old.safetensors": b"x", "onnx/config.json": b"{}"}
    model_factories.load_llm(REPO_ID, backend="transformers")
    assert set(read_files(mock_hub.snapshot)) == expected
    mock_hub.requested_paths.clear()
    model_factories.load_llm(REPO_ID)
    assert mock_hub.requested_paths == []


def test_additional_chat_templates_are_downloaded(mock_hub):
    mock_hub.files[TOOL_TEMPLATE] = b"tools"
    assert model_factories.load_llm(REPO_ID).tokenizer.chat_template["tool_use"] == "tools"


@pytest.mark.parametrize("failure", ["offline", "stalled"])
def test_load_succeeds_without_uncached_optional_file(mock_hub, failure, monkeypatch, caplog):
    expected = generate_tokens(REPO_ID)
    path = mock_hub.snapshot / "generation_config.json"
    path.unlink()
    with monkeypatch.context() as patch:
        if failure == "offline":
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
        else:
            stall_requests(mock_hub, patch)
        assert generate_tokens(REPO_ID) == expected
    assert "loading without generation_config.json" in caplog.text
    mock_hub.stalled_path = None
    model_factories.load_llm(REPO_ID)
    assert path.is_file()


def test_unknown_and_gated_repositories_are_reported(mock_hub):
    assert "Repository Not Found" in get_load_error("maker/typo")
    mock_hub.is_gated = True
    assert "Cannot access gated repo" in get_load_error()


def test_refused_connection_is_reported(mock_hub):
    mock_hub.shutdown()
    mock_hub.server_close()
    assert "ConnectError" in get_load_error()


@pytest.mark.parametrize("path", ["/api/", "/tree/"])
def test_stalled_request_times_out(mock_hub, path, monkeypatch):
    hooks = list(get_session().event_hooks["request"])
    stall_requests(mock_hub, monkeypatch, path)
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
    assert "ReadTimeout" in get_load_error()
    assert get_session().event_hooks["request"] == hooks


@pytest.mark.parametrize("has_listing", [True, False])
def test_uncached_weights_report_offline_mode(mock_hub, has_listing, monkeypatch):
    model_factories.load_llm(REPO_ID)
    (mock_hub.snapshot / "model.safetensors").unlink()
    if not has_listing:
        remove_listing(mock_hub)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "offline mode is enabled" in get_load_error().lower()


@pytest.mark.parametrize("role", ["target", "draft"])
@pytest.mark.parametrize(
    ("changes", "side_file", "expected_message"),
    [
        ({"model_type": "t5"}, None, "not a causal model"),
        ({"quantization_config": {"quant_method": "gptq"}}, None, "quantization_config"),
        ({}, "hf_quant_config.json", "hf_quant_config.json"),
        ({}, "adapter_config.json", "adapter_config.json"),
    ],
)
def test_unsupported_model_is_rejected_before_weights_download(
    mock_hub, tiny, role, changes, side_file, expected_message
):
    settings = json.loads(mock_hub.files["config.json"]) | changes
    mock_hub.files["config.json"] = json.dumps(settings).encode()
    if side_file:
        mock_hub.files[side_file] = b"{}"
    assert expected_message in (
        get_load_error() if role == "target" else get_load_error(tiny, REPO_ID)
    )
    assert not any(path.endswith(".safetensors") for path in mock_hub.requested_paths)


def list_downloads(mock_hub):
    return {path.partition("/resolve/")[2] for path in mock_hub.requested_paths} - {""}


def test_revision_is_requested_and_then_cached(mock_hub, tiny):
    tokens = forerun.load(REPO_ID, revision="v2").generate("hi", max_tokens=4).tokens
    assert tokens == generate_tokens(tiny)
    assert any(path.endswith("/revision/v2") for path in mock_hub.requested_paths)
    assert not any("main" in path for path in mock_hub.requested_paths)
    mock_hub.requested_paths.clear()
    forerun.load(REPO_ID, revision="v2")
    assert mock_hub.requested_paths == []
    with pytest.raises(forerun.ModelError, match="revision='v2' needs a Hub id"):
        forerun.load(tiny, revision="v2")


def test_only_the_named_gguf_type_is_downloaded(mock_hub, tmp_path):
    converted = convert_model(create_case_model("llama_biased"))
    (tmp_path / "files").mkdir()
    write_file(tmp_path / "files/tiny-Q8_0.gguf", *converted, "Q8_0", split_max_tensors=20)
    parts = {f"Q8_0/{name}": content for name, content in read_files(tmp_path / "files").items()}
    others = ("tiny-Q4_0.gguf", "tiny-UD-Q8_0.gguf", "mmproj-Q8_0.gguf")
    mock_hub.files = parts | dict.fromkeys(others, b"unused")
    with pytest.raises(forerun.ModelError, match="append :TYPE"):
        forerun.load(REPO_ID)
    tokens = generate_tokens(f"{REPO_ID}:Q8_0")
    assert tokens == generate_tokens(f"{tmp_path}/files:Q8_0")
    assert list_downloads(mock_hub) == {f"{COMMIT}/{name}" for name in parts}
    mock_hub.requested_paths.clear()
    assert generate_tokens(f"{REPO_ID}:q8_0") == tokens
    assert mock_hub.requested_paths == []


def test_gguf_repository_downloads_without_a_warning(mock_hub, monkeypatch):
    log_warning = Mock()
    monkeypatch.setattr("huggingface_hub._snapshot_download.logger.warning", log_warning)
    mock_hub.files = {".gitattributes": b"*.gguf filter=lfs", "tiny-Q8_0.gguf": b"GGUF"}
    Checkpoint(f"{REPO_ID}:Q8_0").list_shard_paths()
    log_warning.assert_not_called()


def test_mask_embedding_is_refused_without_being_downloaded(mock_hub, tiny):
    config = json.dumps({"architectures": ["DFlashDraftModel"]}).encode()
    mock_hub.files = {"config.json": config, "model.safetensors": b"x", "mask_embedding.pt": b"x"}
    assert "mask_embedding.pt is not implemented" in get_load_error(tiny, REPO_ID)


def test_uncached_processor_template_is_downloaded(mock_hub):
    mock_hub.files["chat_template.json"] = b'{"chat_template": "a"}'
    Checkpoint(REPO_ID).list_shard_paths()
    (mock_hub.snapshot / "chat_template.json").unlink()
    assert Checkpoint(REPO_ID).has_file("chat_template.json")
