"""A real Ray on loopback, with two workers of which one is killed in mid-job."""

import contextlib
import ipaddress
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import model_factories
import openai
import psutil
import pytest

from forerun.batch.crash_counter import CrashCounter
from forerun.batch.lines import BatchTask
from forerun.llm import LLM
from forerun.prompt_files import Line

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.*"),
    # Not importorskip: Ray must first be imported within the fixture's environment.
    pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra"),
]
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def ray_environment(tmp_path_factory):
    # Without this file Ray asks the clouds' metadata services where it is, even with its usage
    # reports off.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        )
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        yield


@pytest.fixture(scope="module")
def cluster(ray_environment):
    import ray

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER
    context = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=1 << 28)
    yield context.address_info["address"]
    ray.shutdown()


def find_workers(title):
    """Among the processes that this one has started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            found += [process] * (title in " ".join(process.cmdline()))
        except psutil.Error:
            continue
    return found


def test_a_local_cluster_listens_on_loopback_only(ray_environment, tiny, tmp_path):
    (tmp_path / "in.txt").write_text("Hi")
    command = [sys.executable, "-m", "forerun", "batch", tmp_path / "in.txt", tmp_path / "out"]
    command += ["-n", "4", "--model", tiny, "--device", "cpu", "--threads", "1", "--ray", "local"]
    environment = dict(os.environ)
    del environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # The command must set it itself.
    listeners = set()
    head_has_config = set()
    with psutil.Popen(command, env=environment) as driver:
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                for process in [driver, *driver.children(recursive=True)]:
                    connections = process.net_connections("tcp")
                    listeners |= {(process.name(), c.laddr.ip) for c in connections if not c.raddr}
                    if process.name() == "gcs_server" and (home := process.environ().get("HOME")):
                        config_path = Path(home, "ray_bootstrap_config.yaml")
                        head_has_config.add(home != environment["HOME"] and config_path.exists())
            time.sleep(0.5)
    assert (driver.returncode, head_has_config) == (0, {True})
    assert {"gcs_server", "raylet"} <= {name for name, _ in listeners}
    assert [entry for entry in listeners if not ipaddress.ip_address(entry[1]).is_loopback] == []
    assert len(json.loads((tmp_path / "out").read_text())["tokens"]) == 4


class SimulatedCrash(BaseException):
    """Like a process's death, it escapes every handler."""


def test_a_line_that_crashes_its_worker_fails_alone(ray_environment, tiny, monkeypatch):
    """Workers run in this process, since each real restart takes seconds."""
    import pyarrow
    import ray

    from forerun.batch import ray_data

    counter = CrashCounter()
    handle = SimpleNamespace(
        start_attempt=SimpleNamespace(remote=counter.start_attempt),
        finish_attempt=SimpleNamespace(remote=counter.finish_attempt),
    )
    monkeypatch.setattr(ray, "get", lambda value: value)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_actor_id=str))
    create_request = LLM.create_requests

    def crash(*_, **__):
        raise SimulatedCrash

    def create_request_or_crash(llm, prompt, *arguments, **options):
        return crash() if prompt == "crash" else create_request(llm, prompt, *arguments, **options)

    monkeypatch.setattr(LLM, "create_requests", create_request_or_crash)
    task = BatchTask("toy", "auto", {"max_tokens": 4}, True)
    lines = [(n, Line(n, text, False)) for n, text in enumerate(["a", "crash", "b"], 1)]
    block = pyarrow.table({"line": list(map(pickle.dumps, lines))})
    arguments = {"model": str(tiny), "draft": [], "device": "cpu"}
    start_worker = partial(ray_data._Worker, arguments, task, handle)
    for _ in range(2):  # in the block, then alone
        with pytest.raises(SimulatedCrash):
            start_worker()(block)
    first, crashed, last = map(json.loads, start_worker()(block)["answer"].to_pylist())
    assert (crashed["id"], crashed["error"]["code"]) == (2, "worker_crashed")
    expected = model_factories.load_llm(tiny).generate_batch(["a", "b"], max_tokens=4)
    assert [first["tokens"], last["tokens"]] == [result.tokens for result in expected]

    monkeypatch.setattr(ray_data, "load", crash)
    for expected_error in (SimulatedCrash, SimulatedCrash, MemoryError):
        with pytest.raises(expected_error):
            start_worker()


def test_batch_survives_a_killed_worker(cluster, tiny, run, tmp_path):
    prompts, out = tmp_path / "in.txt", tmp_path / "ray.jsonl"
    prompts.write_text("\n".join(map(str, range(1200))))
    flags = ["-n", "24", "--model", str(tiny), "--device", "cpu"]
    command = [sys.executable, "-m", "forerun", "batch", prompts, out, *flags]
    with subprocess.Popen([*command, "--ray", cluster, "--workers", "2"]) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.02)
        while process.poll() is None and len(find_workers("ray::MapWorker")) < 2:
            time.sleep(0.02)
        find_workers("ray::MapWorker")[0].send_signal(signal.SIGKILL)
        assert out.read_bytes().count(b"\n") < 1200
    assert process.returncode == 0
    run("batch", prompts, tmp_path / "local.jsonl", *flags)
    assert out.read_bytes() == (tmp_path / "local.jsonl").read_bytes()
    assert [json.loads(line)["id"] for line in out.read_bytes().splitlines()] == list(
        range(1, 1201)
    )


def test_serving_survives_a_killed_replica(cluster, tiny, monkeypatch):
    from ray import serve

    from forerun.server.ray_serve import build

    arguments = {"model": str(tiny), "replicas": "2", "served_name": "toy", "device": "cpu"}
    monkeypatch.delenv("FORERUN_API_KEY", raising=False)
    with pytest.raises(ValueError, match="FORERUN_API_KEY"):
        build(arguments)
    monkeypatch.setenv("FORERUN_API_KEY", "key")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    try:
        serve.run(build(arguments))
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=5)
        expected = model_factories.load_llm(tiny).generate(CHAT, max_tokens=40).text
        options = {"model": "toy", "messages": CHAT, "max_tokens": 40}
        for number in range(12):
            if number == 4:
                victim, _ = find_workers("ray::ServeReplica")
                victim.send_signal(signal.SIGKILL)
            assert client.chat.completions.create(**options).choices[0].message.content == expected
        chunks = client.chat.completions.create(stream=True, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
    finally:
        serve.shutdown()
