"""What /metrics tells Prometheus. Tokens are counted in plain integers, and read at a scrape."""

import time
from collections.abc import Callable, Iterator

from fastapi import Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from modelkiln.engine.driving import Driver
from modelkiln.engine.server.batcher import Batcher, Job

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics(Collector):
    def __init__(self, driver: Driver, batcher: Batcher, places: Callable[[], int]) -> None:
        self._driver, self._batcher, self._places = driver, batcher, places
        self._registry = CollectorRegistry()
        self._requests = Counter(
            "modelkiln_requests",
            "Requests that have ended. Status 499 is a client that left.",
            ["endpoint", "status"],
            registry=self._registry,
        )
        self._first = self._histogram("first_token", "From a request to its first token.")
        self._whole = self._histogram("request", "From a request to the end of its whole answer.")
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def record(self, endpoint: str, status: int, began: float, job: Job | None) -> None:
        self._requests.labels(endpoint, status).inc()
        if job is not None and job.first_token is not None:
            self._first.observe(job.first_token - began)
        if status == 200:
            self._whole.observe(time.monotonic() - began)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    def collect(self) -> Iterator[Metric]:
        load, tokens = self._driver.load(), self._batcher.tokens
        for name, value, text in [
            ("sequences_running", load.running, "Choices in the batch."),
            ("sequences_waiting", load.waiting + self._batcher.waiting, "Choices in the queue."),
            ("places_taken", self._places(), "Choices being read, queued, made or sent."),
            ("cache_pages", load.pages, "Pages of keys and values."),
            ("cache_pages_used", load.pages - load.free_pages, "Those that running choices hold."),
        ]:
            yield GaugeMetricFamily(f"modelkiln_{name}", text, value)
        for name, value, text in [
            ("prompt", tokens.prompt, "Tokens of prompts."),
            ("cached", tokens.cached, "Those of them that came from the prefix cache."),
            ("generated", tokens.generated, "Tokens of answers."),
        ]:
            yield CounterMetricFamily(f"modelkiln_{name}_tokens", text, value)

    def _histogram(self, name: str, text: str) -> Histogram:
        name = f"modelkiln_{name}_seconds"
        return Histogram(name, text, buckets=_SECONDS, registry=self._registry)
