"""Connects to a Ray cluster, or starts a private one for the address "local"."""

import logging
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def connect_to_ray(address: str) -> Iterator[None]:
    """Ray reads its environment at import, so enter this before importing it."""
    if address == "local":
        # Despite its name, this selects the loopback address on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        # By default the token is a file under HOME, which differs between the head and workers.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    head_environment = {}
    if address == "local":
        head_environment["HOME"] = _create_head_home()
        head_environment["PYTHONUSERBASE"] = site.getuserbase()
        # Restore HOME in workers, which need the Hugging Face and Forerun caches.
        options["runtime_env"] = {"env_vars": {"HOME": str(Path.home())}}
        options["include_dashboard"] = False
    try:
        with _override_environment(**head_environment):
            ray.init(address, **options)
    except Exception as error:  # Ray raises plain Exception for a startup timeout
        raise ConnectionError(f"--ray {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
        # The directory is kept after a failed start, because Ray's processes may still read it.
        if head_environment:
            shutil.rmtree(head_environment["HOME"], ignore_errors=True)


def _create_head_home() -> str:
    """Create a HOME directory for the head node, containing `ray_bootstrap_config.yaml`.

    Without that file, Ray queries cloud metadata services even if usage reporting is disabled.
    """
    directory = tempfile.mkdtemp(prefix="forerun-ray-")
    Path(directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    return directory


@contextmanager
def _override_environment(**variables: str) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(previous_values)
