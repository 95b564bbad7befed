"""The Prometheus metrics that `/metrics` exports."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from forerun.protocols.job import Job

_COUNTER_DESCRIPTIONS = {
    "prompt_tokens": "Prompt tokens",
    "cached_tokens": "Prompt tokens found in the prefix cache",
    "new_tokens": "Generated tokens",
    "passes": "Forward passes after the first token, summed over completions",
    "drafted": "Draft tokens verified",
    "accepted": "Draft tokens accepted",
}
_GAUGE_DESCRIPTIONS = {
    "running": "Running completions",
    "waiting": "Waiting completions",
    "cache_bytes": "KV cache size in bytes",
}
_LATENCY_BUCKETS_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    """The metrics of the whole server or of one owner."""

    def __init__(self, **gauge_readers: Callable[[], float]) -> None:
        self.registry = CollectorRegistry()
        metric_options: dict[str, Any] = {"namespace": "forerun", "registry": self.registry}
        self._counters = {
            name: Counter(name, description, **metric_options)
            for name, description in _COUNTER_DESCRIPTIONS.items()
        }
        self._completion_counter = Counter(
            "replies", "Completions by finish reason", ["reason"], **metric_options
        )
        self._first_token_latency = Histogram(
            "first_token_seconds",
            "Time to first token",
            buckets=_LATENCY_BUCKETS_SECONDS,
            **metric_options,
        )
        for name, read_gauge in gauge_readers.items():
            Gauge(name, _GAUGE_DESCRIPTIONS[name], **metric_options).set_function(read_gauge)

    def record_job(self, job: Job[Any]) -> None:
        for choice in job.choices:
            stats = choice.request.stats
            self._completion_counter.labels(choice.finish_reason or "abandoned").inc()
            for name, counter in self._counters.items():
                counter.inc(getattr(stats, name))
            if stats.new_tokens:
                self._first_token_latency.observe(stats.prefill_seconds)

    def render_text(self) -> bytes:
        return generate_latest(self.registry)
