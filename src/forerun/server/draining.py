"""A uvicorn server whose graceful shutdown waits for completions, but not for stalled clients."""

import asyncio
import socket
import time

import uvicorn
from fastapi import FastAPI

STALL_TIMEOUT_SECONDS = 5.0  # Measured from the end of the last completion.
_POLL_INTERVAL_SECONDS = 0.1


class DrainingServer(uvicorn.Server):
    def __init__(self, app: FastAPI) -> None:
        """`app` comes from `create_app`."""
        super().__init__(uvicorn.Config(app, log_level="warning", access_log=False))
        self._is_busy = app.state.is_busy

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        watchdog = asyncio.create_task(self._abort_stalled_connections())
        try:
            await super().shutdown(sockets)
        finally:
            watchdog.cancel()

    async def _abort_stalled_connections(self) -> None:
        """uvicorn's own timeout would also cancel completions that are still being generated."""
        last_busy_time = time.monotonic()
        while time.monotonic() - last_busy_time < STALL_TIMEOUT_SECONDS:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            if self._is_busy():
                last_busy_time = time.monotonic()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
