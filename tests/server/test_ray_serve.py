"""The deployment's configuration. No Ray cluster is started."""

import pytest

pytest.importorskip("ray.serve")

from forerun.server.ray_serve import build


def build_deployment(**arguments):
    return build({"no_api_key": "true"} | arguments)._bound_deployment


def test_full_queue_is_a_429_and_shutdown_waits_for_long_completions():
    config = build_deployment(max_queue="8")._deployment_config
    assert config.backpressure_config.status_code == 429
    assert config.backpressure_config.retry_after_s == 10
    assert config.max_ongoing_requests > 2 * 8  # A replica's maximum across all API keys.
    assert config.graceful_shutdown_timeout_s == 3600


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, 0),
        ({"backend": "triton", "weights": "int8"}, 1),
        ({"device": "cuda"}, 1),
        ({"device": "cuda", "gpus": "0.5"}, 0.5),
    ],
)
def test_replica_reserves_a_gpu_if_it_needs_one(arguments, expected):
    assert build_deployment(**arguments).ray_actor_options["num_gpus"] == expected
