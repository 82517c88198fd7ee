"""What a server exports to Prometheus."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.ready = Gauge("ipu_ready", "1 once the model is loaded.", registry=registry)
        self.requests = Counter(
            "ipu_requests", "Requests, with the status 499 if the client left.", ["route", "status"], registry=registry
        )
        self.latency = Histogram(
            "ipu_request_seconds",
            "From a request's head to its answer.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.queued = Gauge("ipu_queue_length", "Requests that were taken and are not yet answered.", registry=registry)
        self.waits = Histogram(
            "ipu_wait_seconds", "From joining the queue to the device.", buckets=_SECONDS, registry=registry
        )
        self.steps = Histogram("ipu_step_seconds", "Each run of the device.", buckets=_SECONDS, registry=registry)
        self.batches = Counter("ipu_batches", "Micro-batches that held a request's data.", registry=registry)
        self.rows = Counter("ipu_rows", "Rows or pictures that were run for requests.", registry=registry)
        self.padding = Counter("ipu_padding_rows", "Rows that only filled a step.", registry=registry)
        self.compilations = Counter("ipu_compilations", "Shapes that were compiled.", registry=registry)
        self.tokens = Counter("ipu_tokens", "Tokens of finished completions.", ["kind"], registry=registry)
