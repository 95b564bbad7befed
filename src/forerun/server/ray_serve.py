"""The server as a Ray Serve application, with an engine in each replica.

serve run forerun.server.ray_serve:build model=MODEL replicas=2
"""

import os
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.serve.config import BackpressureConfig

from forerun.defaults import DEFAULT_MAX_QUEUE_SIZE, DEFAULT_MODEL
from forerun.loading import load
from forerun.server.access import API_KEYS_VARIABLE, METRICS_KEY_VARIABLE, AccessPolicy, read_keys
from forerun.server.app import create_app
from forerun.server.errors import RETRY_AFTER_SECONDS

_LOAD_ARGUMENTS = ("model", "draft", "weights", "kv_cache_dtype", "device", "backend")
_DEPLOYMENT_ARGUMENTS = (
    "replicas",
    "threads",
    "gpus",
    "served_name",
    "max_queue",
    "no_api_key",
    "hosts",
    "origins",
)
# Ray's default of 20 seconds aborts long completions. An idle replica exits immediately.
_DRAIN_TIMEOUT_SECONDS = 3600


@serve.ingress()
class Replica:
    def __init__(
        self, load_arguments: dict[str, Any], served_name: str, access: AccessPolicy, max_queue: int
    ) -> None:
        self._app = create_app(load(**load_arguments), served_name, access, max_queue)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def build(arguments: Mapping[str, Any]) -> Any:
    """Ray chooses the listen addresses, so an API key is required unless `no_api_key` is true."""
    known_names = _LOAD_ARGUMENTS + _DEPLOYMENT_ARGUMENTS
    if unknown_names := set(arguments) - set(known_names):
        raise ValueError(f"unknown argument {min(unknown_names)!r}; expected one of {known_names}")
    keys = read_keys((), os.environ)
    if not keys and str(arguments.get("no_api_key")).lower() != "true":
        raise ValueError(f"set {API_KEYS_VARIABLE}, or pass no_api_key=true to serve anyone")
    hosts = str(arguments.get("hosts", "")).split()
    origins = str(arguments.get("origins", "")).split()
    thread_count = int(arguments.get("threads", 1))
    load_arguments = {name: arguments[name] for name in _LOAD_ARGUMENTS if name in arguments}
    served_name = arguments.get("served_name") or load_arguments.get("model", DEFAULT_MODEL)
    max_queue = int(arguments.get("max_queue", DEFAULT_MAX_QUEUE_SIZE))
    # Ray hides every GPU from an actor that reserves none.
    needs_gpu = (
        str(load_arguments.get("device")).startswith("cuda")
        or load_arguments.get("backend") == "triton"
    )
    gpu_count = float(arguments.get("gpus", needs_gpu))
    deployment = serve.deployment(
        Replica,
        name="forerun",
        num_replicas=int(arguments.get("replicas", 1)),
        # Exceeds the replica's own limit, which is applied per API key, unlike Ray's.
        max_ongoing_requests=4 * max_queue,
        max_queued_requests=max_queue,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=RETRY_AFTER_SECONDS),
        graceful_shutdown_timeout_s=_DRAIN_TIMEOUT_SECONDS,
        ray_actor_options={"num_cpus": thread_count, "num_gpus": gpu_count},
    )
    access = AccessPolicy(keys, True, hosts, origins, os.environ.get(METRICS_KEY_VARIABLE) or None)
    return deployment.bind(
        load_arguments | {"threads": thread_count}, served_name, access, max_queue
    )
