"""`forerun serve`."""

import os
import signal
import socket
from dataclasses import dataclass
from typing import Annotated

import typer
from typer import Option

from forerun.cli.options import ModelFlags, SettingFlags
from forerun.defaults import DEFAULT_MAX_QUEUE_SIZE

_GIB = 1 << 30


@dataclass
class AccessFlags:
    host: Annotated[str, Option(help="Any but a loopback address needs a key.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535, help="0 takes a free one.")] = 8000
    api_key: Annotated[list[str] | None, Option(help="Repeatable; or FORERUN_API_KEY.")] = None
    metrics_key: Annotated[
        str | None, Option(help="Reads all keys' metrics; or FORERUN_METRICS_KEY.")
    ] = None
    no_api_key: Annotated[bool, Option("--no-api-key", help="Serve anyone who asks.")] = False
    allow_host: Annotated[list[str] | None, Option(help="A name for this server.")] = None
    allow_origin: Annotated[list[str] | None, Option(help="A web page that may call.")] = None


def serve(
    model_flags: ModelFlags,
    flags: AccessFlags,
    setting_flags: SettingFlags,
    served_name: Annotated[str | None, Option(help="The model's name in the API.")] = None,
    max_queue: Annotated[
        int, Option(min=1, help="Replies running or waiting.")
    ] = DEFAULT_MAX_QUEUE_SIZE,
    cache_gb: Annotated[
        float | None, Option(min=0, help="For running replies. Default: 70% of free memory.")
    ] = None,
    prefix_cache_gb: Annotated[float, Option(min=0, help="For finished ones.")] = 2.0,
) -> None:
    """Serve OpenAI's and Anthropic's APIs and a chat page. Settings are the requests' defaults."""
    from forerun.server.access import (
        API_KEYS_VARIABLE,
        METRICS_KEY_VARIABLE,
        AccessPolicy,
        is_loopback,
        read_keys,
    )
    from forerun.server.app import create_app
    from forerun.server.draining import DrainingServer

    defaults = setting_flags.build_options()
    api_keys = read_keys(flags.api_key or (), os.environ)
    is_exposed = not is_loopback(flags.host)
    if is_exposed and not api_keys and not flags.no_api_key:
        advice = f"give --api-key or {API_KEYS_VARIABLE}, or --no-api-key to serve anyone"
        raise ValueError(f"other machines could reach {flags.host!r}; {advice}")
    metrics_key = flags.metrics_key or os.environ.get(METRICS_KEY_VARIABLE) or None
    access = AccessPolicy(
        api_keys, is_exposed, flags.allow_host or (), flags.allow_origin or (), metrics_key
    )
    # Bind first, so that a port conflict is reported before the model loads.
    is_ipv6 = ":" in flags.host
    address_family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    with socket.socket(address_family, proto=socket.IPPROTO_TCP) as listen_socket:
        listen_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listen_socket.bind((flags.host, flags.port))
        except OSError as error:
            raise ValueError(
                f"can't listen on {flags.host}:{flags.port}: {error.strerror}"
            ) from None
        llm = model_flags.load_llm()
        llm.engine.scheduler.prefix_cache.budget = int(prefix_cache_gb * _GIB)
        if cache_gb is not None:
            llm.engine.scheduler.budget = int(cache_gb * _GIB)
            llm.engine.scheduler.max_bytes = int((cache_gb + prefix_cache_gb) * _GIB)
        model_name = served_name or model_flags.model
        app = create_app(llm, model_name, access, max_queue, defaults)
        listen_socket.listen()
        url_host = f"[{flags.host}]" if is_ipv6 else flags.host
        url = f"http://{url_host}:{listen_socket.getsockname()[1]}"
        # uvicorn drains on this signal and then raises it again, which would exit with an error.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        server = DrainingServer(app)
        typer.echo(f"Serving {model_name} at {url}/v1, with a chat page at {url}", err=True)
        server.run([listen_socket])
