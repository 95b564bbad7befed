"""Admits jobs to the engine within the queue's limit, and records their metrics."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from prometheus_client import ProcessCollector

from forerun.engine.asynchronous import AsyncEngine, RequestGroup
from forerun.protocols.errors import ApiError
from forerun.protocols.job import Job
from forerun.server.metrics import Metrics


class JobQueue:
    """Use it only on the event loop."""

    def __init__(self, engine: AsyncEngine, max_queue: int, owners: Sequence[str]) -> None:
        """`max_queue` limits the number of running and waiting requests.

        When the queue is full, an owner may still fill its equal share of `max_queue`, so that
        other owners cannot starve it.
        """
        self._engine = engine
        self._max_queue = max_queue
        self._owner_share = max(max_queue // len(owners), 1)
        self._jobs: dict[Job[Any], RequestGroup] = {}
        self.metrics = Metrics(
            running=lambda: engine.load[0],
            waiting=lambda: engine.load[1],
            cache_bytes=lambda: engine.load[2],
        )
        ProcessCollector(registry=self.metrics.registry)
        # Memory and CPU time are omitted, because they reveal other owners' sequence lengths.
        self.owner_metrics = {
            owner: Metrics(
                running=partial(self._count_unfinished, owner, has_started=True),
                waiting=partial(self._count_unfinished, owner, has_started=False),
            )
            for owner in owners
        }

    @property
    def is_generating(self) -> bool:
        return any(not request.is_done for job in self._jobs for request in job.requests)

    def check_capacity(self, owner: str, request_count: int = 1) -> None:
        if request_count > self._max_queue:
            limit = f"this server's queue of {self._max_queue}; see --max-queue"
            raise ApiError(400, f"n: {request_count} choices can't fit in {limit}", "n")
        total_count = sum(len(job.requests) for job in self._jobs)
        owner_count = sum(len(job.requests) for job in self._jobs if job.owner == owner)
        exceeds_queue = total_count + request_count > self._max_queue
        exceeds_owner_share = owner_count + request_count > self._owner_share
        if exceeds_queue and exceeds_owner_share:
            message = f"the queue of {self._max_queue} is full"
            raise ApiError(429, message, code="rate_limit_exceeded")

    def start_job(self, job: Job[Any]) -> RequestGroup:
        self.check_capacity(job.owner, len(job.requests))
        self._jobs[job] = self._engine.submit(job.requests, is_streaming=job.api_request.stream)
        return self._jobs[job]

    def finish_job(self, job: Job[Any]) -> None:
        """Remove `job`, finished or not. The engine drops its requests at the next step."""
        if group := self._jobs.pop(job, None):
            group.cancel()
            self.metrics.record_job(job)
            self.owner_metrics[job.owner].record_job(job)

    def _count_unfinished(self, owner: str, has_started: bool) -> int:
        requests = (request for job in self._jobs if job.owner == owner for request in job.requests)
        return sum(
            not request.is_done and bool(request.stats.new_tokens) == has_started
            for request in requests
        )
